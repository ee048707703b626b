"""Runs llama.cpp's converter on tiny models: `convert.py CHECKOUT FOLDER...`. It needs the checkout's own `gguf`."""

import sys
from pathlib import Path

checkout, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]

import conversion  # noqa: E402
import gguf  # noqa: E402
from conversion.base import ModelBase, ModelType, get_model_architecture  # noqa: E402

for folder in folders:
    settings = ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(get_model_architecture(settings, ModelType.TEXT))
    kind.no_mtp = not folder.name.endswith("-mtp")
    kind.mtp_only = folder.name.endswith("-only-mtp")
    fused = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), folder.name.endswith("-fused"))
    target = folder.parents[1] / folder.name / "target"  # a drafter's
    own = {"target_model_dir": target if target.is_dir() else None, **fused}
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True, **own)
    converter = getattr(converter, "impl", converter)
    converter.get_vocab_base_pre = lambda _: "gpt-2"  # it knows only published tokenizers
    converter.set_vocab = converter._set_vocab_gpt2
    if mask := (settings.get("dflash_config") or settings).get("mask_token_id"):  # its own set_vocab would add that
        converter.gguf_writer.add_mask_token_id(mask)
    converter.write()
