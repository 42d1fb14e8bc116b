"""The inference engines, as steps: ONNX Runtime, OpenVINO and llama.cpp."""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workloads import Workload

Step = Callable[..., Tensor]
_RESTARTS_AFTER = 128


class _Exportable(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.step = workload.model, workload.step

    def forward(self, *batch: Tensor) -> Tensor:
        return self.step(*batch)


@contextlib.contextmanager
def exported(workload: Workload) -> Iterator[str]:
    """The path of its ONNX form."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        path = f"{folder}/model.onnx"
        with torch.no_grad():
            torch.onnx.export(_Exportable(workload).eval(), workload.batch(), path, verbose=False)
        yield path


def onnx_runtime(path: str, in_int8: bool = False) -> Step:
    import onnxruntime

    if in_int8:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        model = onnx.load(path)
        del model.graph.value_info[:]  # The quantizer transposes weights, and leaves their shapes.
        quantize_dynamic(model, path := f"{path}.int8", op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def step(*batch: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, batch, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return step


def openvino(path: str, in_bfloat16: bool = False) -> Step:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if in_bfloat16 else "f32",
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the other sides run on too.
    }
    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # The file is about to be deleted.
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return lambda *batch: torch.from_numpy(request.infer([x.numpy() for x in batch])[0])


def llama_cpp(model: Any, width: str) -> Step:
    """One token a call, of a Llama model. `width` is a type of GGML's, such as Q4_0."""
    import llama_cpp as api

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    api.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, width, path := f"{folder}/model.gguf")
        loaded = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.n_threads = 2 * _RESTARTS_AFTER, torch.get_num_threads()
    context, calls = api.llama_init_from_model(loaded, settings), itertools.count()

    def step(token: Tensor) -> Tensor:
        if next(calls) % _RESTARTS_AFTER == 0:
            api.llama_memory_clear(api.llama_get_memory(context), False)
        tokens = (api.llama_token * 1)(token.item())
        if api.llama_decode(context, api.llama_batch_get_one(tokens, 1)):
            raise RuntimeError("llama.cpp could not decode a token")
        logits = np.ctypeslib.as_array(api.llama_get_logits(context), (model.config.vocab_size,))
        return torch.tensor(logits)[None, None]

    return step


def _write_gguf(model: Any, width: str, path: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbouring features, where Transformers pairs the halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType[width if weight.ndim > 1 else "F32"]
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
