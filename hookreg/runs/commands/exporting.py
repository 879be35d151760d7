"""`hookreg export`: a run's weights alone, for use without hookreg."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from hookreg._internal.files import replacing
from hookreg._internal.log import as_plain_text
from hookreg.checkpoint import trainable_only
from hookreg.checkpoint.store import refuse_overwriting
from hookreg.checkpoint.weights import plain_state_dict
from hookreg.config.build import assemble
from hookreg.core.errors import ConfigError, some
from hookreg.core.registry import MODELS
from hookreg.core.splits import Splits
from hookreg.runs.commands.run import SavedRun
from hookreg.runs.commands.weights import (
    chosen_weights,
    describe_choice,
    load_into,
    read_without_optimizer,
)
from hookreg.runs.folder.outputs import writing_in

_TORCH_ENDINGS = (".pt", ".pth", ".bin", ".ckpt")


def export(saved: SavedRun, out: Path, *, ema: bool) -> None:
    outputs = saved.outputs("export", ema=ema)
    refuse_overwriting(out)
    outputs.check_place(out)
    if out.resolve() == saved.folder.resolve():
        raise ConfigError(f"--out {out} is among the run's own files. Choose another.")
    content = read_without_optimizer(saved)
    is_file = out.suffix in (".safetensors", *_TORCH_ENDINGS)
    model = None
    if not is_file or trainable_only.ENTRY in content:
        model = _model(saved, None if is_file else out)
        load_into(model, saved, content, ema=ema)
    with writing_in(out if out.is_dir() else out.parent, out) as scratch:
        new = scratch / f"new{out.suffix}"
        files = {out: new}
        if is_file:
            weights = (
                chosen_weights(saved, content, ema=ema)
                if model is None
                else plain_state_dict(model)
            )
            _write_file(weights, new)
            if columns := saved.trained().columns:  # the weights are of no use without them
                files[out.with_suffix(".columns.json")] = beside = scratch / "columns.json"
                beside.write_text(json.dumps(asdict(columns), indent=2))
            outputs.publish(files, refuses=True)
        else:
            new.mkdir()
            model.save_pretrained(new)  # type: ignore[operator, union-attr]
            outputs.publish_folder(new, out)
    written = " and ".join(map(str, files))
    print(as_plain_text(f"Wrote {describe_choice(saved, content, ema=ema)}, to {written}."))


def _model(saved: SavedRun, folder: Path | None) -> nn.Module:
    """Build the run's model on the CPU, without the run's data or hooks."""
    advice = "Give --out a name that ends in .safetensors or .pt."
    if folder is not None and folder.is_file():
        raise ConfigError(f"--out {folder} is a file, and save_pretrained needs a folder. {advice}")
    saved.require(["model"], "export")
    cfg = saved.config()
    cfg.TEST_ONLY = cfg.TEST_MODEL = cfg.MODEL.COMPILE = False
    cfg.MACHINE.DEVICE = "cpu"
    cfg.DATA.VAL.FRACTION, cfg.DATA.TRAIN.SAMPLER, cfg.METERS = None, None, {}
    cfg.MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN = False
    no_method = ConfigError(f"This model has no save_pretrained to write a folder with. {advice}")
    if folder is not None and MODELS.get(cfg.MODEL.NET.get("name")) in MODELS.built_in:
        raise no_method
    model = assemble(cfg, Splits([torch.zeros(1)]), trained=saved.trained()).base_model
    if folder is not None and not hasattr(model, "save_pretrained"):
        raise no_method
    return model


def _write_file(weights: dict[str, Any], out: Path) -> None:
    if out.suffix != ".safetensors":
        with replacing(out) as file:
            torch.save(weights, file)
        return
    if odd := [name for name, value in weights.items() if not _is_plain(value)]:
        raise ConfigError(f"safetensors holds only dense tensors, and not {some(odd)}. Use .pt.")
    # safetensors refuses tensors that share memory, and load_state_dict needs every name, so copy.
    seen: set[int] = set()
    for name, tensor in weights.items():
        is_shared = (memory := tensor.untyped_storage().data_ptr()) in seen
        weights[name] = tensor.clone().contiguous() if is_shared else tensor.contiguous()
        seen.add(memory)
    try:
        save_file(weights, out, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized
