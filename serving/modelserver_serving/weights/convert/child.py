"""The converter's child process: turns ./model into ./model.gguf, with network access blocked."""

import ctypes
import importlib
import os
import runpy
import sys
from pathlib import Path

from modelserver_core.sizing.footprint import WRITTEN_DIRECTLY

CHECK_TOKENIZER = "tokenizer"
"""In place of a quantization, this asks for the vocabulary alone."""
PROJECTOR_PREFIX = "projector-"
"""Before a quantization, this asks for the image encoder."""
# llama.cpp's default is 8 GiB.
_QUANTIZER_BUFFER_BYTES = 128 * 2**20


def _block_network(event: str, _: tuple[object, ...]) -> None:
    """An audit hook that makes Python's attempts to use the network fail."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise PermissionError("the converter may not use the network")


def _has_optional_draft_layers() -> bool:
    conversion = importlib.import_module("conversion")
    config = conversion.ModelBase.load_hparams(Path("model"), False)
    architecture = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
    try:
        return bool(conversion.get_model_class(architecture).supports_mtp_export)
    except NotImplementedError:
        return False  # The converter itself reports an unknown architecture.


def _run_converter(converter_folder: str, outtype: str, outfile: str, *options: str) -> None:
    sys.path.insert(0, converter_folder)
    # The engine never loads the layers that predict further tokens, and fine-tunes often lack their weights.
    if "--mmproj" not in options and _has_optional_draft_layers():
        options = (*options, "--no-mtp")
    script = os.path.join(converter_folder, "convert_hf_to_gguf.py")
    sys.argv = [script, "model", "--outtype", outtype, "--outfile", outfile, *options]
    runpy.run_path(script, run_name="__main__")


def _quantize(source: str, quantization: str, target: str) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.max_buf_size = _QUANTIZER_BUFFER_BYTES
    # The dry run logs the size of the result, by which the parent measures the progress.
    for dry_run in (True, False):
        params.dry_run = dry_run
        if llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.pointer(params)) != 0:
            sys.exit(f"llama.cpp could not quantize the model to {quantization}")


def main(converter_folder: str, quantization: str) -> None:
    """Convert in one pass if the converter can write `quantization` itself, and otherwise quantize in a second."""
    sys.addaudithook(_block_network)
    if quantization == CHECK_TOKENIZER:
        _run_converter(converter_folder, "f16", "model.gguf", "--vocab-only")
    elif quantization.startswith(PROJECTOR_PREFIX):
        _run_converter(converter_folder, quantization.removeprefix(PROJECTOR_PREFIX).lower(), "model.gguf", "--mmproj")
    elif quantization in ("auto", *WRITTEN_DIRECTLY):
        _run_converter(converter_folder, quantization.lower(), "model.gguf")
    else:
        _run_converter(converter_folder, "auto", "full.gguf")
        _quantize("full.gguf", quantization, "model.gguf")


if __name__ == "__main__":
    main(*sys.argv[1:])
