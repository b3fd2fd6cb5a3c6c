"""With a stand-in phone, whose runner is Qualcomm's emulator."""

import json

import pytest

import phi_qnn

pytest_plugins = ["phone.fixtures"]


def test_the_phone_scores_as_the_emulator_does(bundle, phone, emulators, build_folder, command):
    emulators.folders.add(bundle)
    options = ["--on", "device", "-s", phone.serial, "-b", build_folder, "--json"]
    result = command("compare", bundle, "--text-tokens", 24, "--greedy-tokens", 4, *options)
    found = json.loads(result.stdout)
    expected = phi_qnn.compare_bundle(bundle, on="emulator", text_tokens=24)
    assert [rung["name"] for rung in found["ladder"][1:]] == ["simulator", "device", "device"]
    assert found["kl"] == pytest.approx(expected.kl, rel=0.01)
    assert found["greedy"]["token_ids"] == expected.greedy.token_ids
