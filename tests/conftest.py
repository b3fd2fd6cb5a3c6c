import pytest
import tiny
from hypothesis import HealthCheck, settings

import phi_qnn

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny.write_checkpoint(folder, partial_rotary_factor=0.75)
    return folder


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """The folder of a tiny Phi-3 in two shards, with prefill 8 and context 64. Do not change it."""
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    phi_qnn.export_model(checkpoint, folder, prefill_ar_len=8, max_seq_len=64, num_sharding=2)
    return folder
