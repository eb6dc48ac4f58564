"""A model's image encoder on llama.cpp, through its mtmd library."""

import ctypes
import weakref
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp

from modelserver_serving.runners.image_span import ImageLayout, ImageSpan
from modelserver_serving.runners.interface import Bytes, EncodedSpan, InvalidInputError, Pause, Positions, Tokenizer
from modelserver_serving.runners.llama import library
from modelserver_serving.runners.llama.library import Handle

# llama.cpp cannot put these models' embeddings and tokens into one batch.
_ARCHITECTURES_WITHOUT_MIXED_BATCHES = ("cogvlm", "deepseek4", "deepseek41", "inkling2", "inkling2_loop", "limite")
# Stopping after every node would keep ggml from fusing any.
_NODES_BETWEEN_PAUSES = 8


class ProjectorError(Exception):
    """The file is no image encoder of this model."""


class LlamaProjector:
    """The `Projector` for llama.cpp."""

    def __init__(self, path: Path, model: Handle, tokenizer: Tokenizer, threads: int, on_gpu: bool) -> None:
        self._tokenizer = tokenizer
        self._width: int = llama_cpp.llama_model_n_embd_inp(model)
        self._pause: Pause = lambda: None
        self._interruption: BaseException | None = None
        self._nodes_seen = 0
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)
        library.capture_log(mtmd_cpp.mtmd_log_set)
        params = mtmd_cpp.mtmd_context_params_default()
        params.use_gpu = on_gpu
        params.n_threads = threads
        params.print_timings = False
        params.cb_eval = self._callback
        # On a GPU this reserves the encoder's buffers, before the KV cache takes what is left.
        params.warmup = on_gpu
        self._context: Handle = mtmd_cpp.mtmd_init_from_file(bytes(path), model, params)
        if not self._context or not mtmd_cpp.mtmd_support_vision(self._context):
            raise ProjectorError(library.last_error() if not self._context else "it encodes no images")
        self.is_bidirectional: bool = mtmd_cpp.mtmd_decode_use_non_causal(self._context, None)
        architecture = library.metadata(model, "general.architecture")
        self._is_gemma3 = architecture == "gemma3"
        self.needs_whole_spans = self.is_bidirectional or architecture in _ARCHITECTURES_WITHOUT_MIXED_BATCHES

    def prepare(self, pixels: Bytes) -> "_PreparedImage":
        height, width, _ = pixels.shape
        data: Handle = ctypes.cast(pixels.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
        bitmap: Handle = mtmd_cpp.mtmd_bitmap_init(width, height, data)
        chunks: Handle = mtmd_cpp.mtmd_input_chunks_init()
        marker = mtmd_cpp.mtmd_default_marker()
        text: Handle = ctypes.pointer(mtmd_cpp.mtmd_input_text(marker, len(marker), False, True))
        bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap)
        status = mtmd_cpp.mtmd_tokenize(self._context, chunks, text, bitmaps, 1)
        mtmd_cpp.mtmd_bitmap_free(bitmap)
        prepared = _PreparedImage(self, chunks, self._tokenizer)
        if self._is_gemma3:  # Its own processor sets an image off with blank lines, and mtmd does not.
            prepared.layout = ["\n\n", *prepared.layout, "\n\n"]
        if status:
            raise InvalidInputError(f"This model cannot read an image of {width}x{height} pixels.", "invalid_image")
        return prepared

    def encode(self, chunk: Handle, pause: Pause) -> EncodedSpan:
        """Compute the embeddings of one of mtmd's image chunks."""
        self._pause = pause
        self._interruption = None
        status = mtmd_cpp.mtmd_encode_chunk(self._context, chunk)
        if self._interruption:
            raise self._interruption
        if status:
            raise RuntimeError(f"llama.cpp could not encode an image: {library.last_errors()}")
        length = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
        output: Handle = mtmd_cpp.mtmd_get_output_embd(self._context)
        embeddings = np.ctypeslib.as_array(output, (length, self._width)).copy()
        has_grid = mtmd_cpp.mtmd_decode_use_mrope(self._context)
        return EncodedSpan(embeddings, _grid_positions(chunk, length) if has_grid else None)

    def _on_node(self, _tensor: Handle, is_question: bool, _: Handle) -> bool:
        """ggml asks for each node whether to stop after it, and after a stop whether to go on."""
        if is_question:
            self._nodes_seen += 1
            return self._nodes_seen % _NODES_BETWEEN_PAUSES == 0
        try:
            self._pause()
        except Exception as error:  # It cannot be raised through C.
            self._interruption = error
        return self._interruption is None


class _PreparedImage:
    """The chunks into which mtmd has cut an image: tiles, and the tokens around them."""

    def __init__(self, projector: LlamaProjector, chunks: Handle, tokenizer: Tokenizer) -> None:
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunks_free, chunks)
        self.layout: ImageLayout = []
        self._projector = projector
        self._image_chunks: list[Handle] = []
        for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks)):
            chunk: Handle = mtmd_cpp.mtmd_input_chunks_get(chunks, index)
            if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens: Handle = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
                self.layout.append(tokenizer.decode([token for token in tokens[: count.value] if token >= 0]))
            else:
                length = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
                self.layout.append(ImageSpan(length, mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)))
                self._image_chunks.append(chunk)

    def encode(self, pause: Pause) -> list[EncodedSpan]:
        return [self._projector.encode(chunk, pause) for chunk in self._image_chunks]


def _grid_positions(chunk: Handle, length: int) -> Positions:
    tokens: Handle = mtmd_cpp.mtmd_input_chunk_get_tokens_image(chunk)
    places = [mtmd_cpp.mtmd_image_tokens_get_decoder_pos(tokens, 0, index) for index in range(length)]
    return np.array([(place.t, place.y, place.x) for place in places], np.int32)
