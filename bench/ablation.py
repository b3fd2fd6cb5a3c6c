"""What each part of a recipe is worth: its KL with that part alone switched off or changed.

python bench/ablation.py MODEL RECIPE TEXT_FILE [--calib FILE] [--only plain --only default]
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

import phi_qnn
from phi_qnn.configs.recipe import load_recipe


def main(
    model: str,
    recipe: str,
    text: Path,
    calib: Path | None = None,
    text_tokens: int = 4096,
    only: list[str] | None = None,
) -> None:
    base = load_recipe(recipe)
    other = "nearest" if base.rounding == "gptq" else "gptq"
    variants = {"default": {}, other: {"rounding": other}}
    for name in base.transforms:
        variants[f"no_{name}"] = {"transforms": [t for t in base.transforms if t != name]}
    variants["plain"] = {"rounding": "nearest", "transforms": []}
    for label in only or variants:
        with TemporaryDirectory() as folder:
            file, bundle = Path(folder, "recipe.json"), Path(folder, "bundle")
            file.write_text(json.dumps(base.model_dump() | variants[label] | {"max_kl": 100}))
            phi_qnn.quantize_model(model, bundle, ptq=file, calib=calib)
            report = phi_qnn.compare_bundle(
                bundle, text=text, text_tokens=text_tokens, greedy_tokens=1
            )
        print(f"{recipe} {label}: KL {report.kl:.4f}, same top token {report.top1:.1%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
