"""Embeds texts with Ebbtide, ONNX Runtime or OpenVINO, from strings to unit vectors.

It runs in its engine's own environment. The first line of input names the engine and the model.
Each later one is a job, with one of the settings that the first answer listed.
"""

import functools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

MAX_TOKENS = 512


class Ebbtide:
    def __init__(self, setup):
        import ebbtide

        quantization = "int8" if setup["int8"] else None
        self._llm = ebbtide.LLM(
            setup["folder"],
            num_threads=setup["threads"],
            quantization=quantization,
            max_model_len=MAX_TOKENS,
        )
        self.version, self.modes = ebbtide.__version__, ["default"]

    def embed(self, texts, mode, batch_size):
        cut = {"truncate_prompt_tokens": -1}
        results = self._llm.embed(texts, use_tqdm=False, tokenization_kwargs=cut)
        return [result.outputs.embedding for result in results]


class Peer:
    """Sorts the texts by length, pads each batch to its longest, and takes the mean of the rows."""

    def __init__(self, setup):
        from tokenizers import Tokenizer

        self.threads = setup["threads"]
        self._tokenizer = Tokenizer.from_file(f"{setup['folder']}/tokenizer.json")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._streams = ThreadPoolExecutor(self.threads)

    def batches(self, texts, batch_size):
        """Each with the places of its texts."""
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        for start in range(0, len(order), batch_size):
            places = order[start : start + batch_size]
            tokens, mask, types = np.zeros((3, len(places), len(ids[places[0]])), np.int64)
            for row, place in enumerate(places):
                tokens[row, : len(ids[place])] = ids[place]
                mask[row, : len(ids[place])] = 1
            yield places, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": types}

    def embed(self, texts, mode, batch_size):
        """A mode with streams runs a batch on each core. The others share a batch among cores."""
        run, vectors = self.runner(mode), [None] * len(texts)

        def embed_batch(batch):
            places, inputs = batch
            sums = (inputs["attention_mask"][:, None].astype(np.float32) @ run(inputs))[:, 0]
            units = sums / np.linalg.norm(sums, axis=1, keepdims=True)
            for place, unit in zip(places, units, strict=True):
                vectors[place] = unit

        each = self._streams.map if "streams" in mode else map
        list(each(embed_batch, self.batches(texts, batch_size)))
        return vectors


class OnnxRuntime(Peer):
    def __init__(self, setup):
        import onnx
        import onnxruntime
        from onnxruntime import quantization
        from onnxruntime.transformers import optimizer

        super().__init__(setup)
        self.version = onnxruntime.__version__
        self.modes = ["plain", "fused", "plain, streams", "fused, streams"]
        work = Path(setup["work"])
        self._files = {"plain": Path(setup["onnx"]), "fused": work / "fused.onnx"}
        if not self._files["fused"].exists():
            # Its fusions for BERT. The session makes the general ones, as it does of any graph.
            fused = optimizer.optimize_model(setup["onnx"], "bert", opt_level=0)
            if not fused.get_nodes_by_op_type("Attention"):
                sys.exit("ONNX Runtime found no attention to fuse, and would not be at its best.")
            fused.save_model_to_file(str(self._files["fused"]))
        for graph, source in list(self._files.items()) if setup["int8"] else ():
            self._files[graph] = work / f"{graph}-int8.onnx"
            if not self._files[graph].exists():
                # Without the reduced range, its products saturate on a CPU that has no VNNI.
                options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                keywords = {"per_channel": True, "reduce_range": True, "extra_options": options}
                quantization.quantize_dynamic(source, self._files[graph], **keywords)

    @functools.cache  # noqa: B019
    def runner(self, mode):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if "streams" in mode else self.threads
        session = onnxruntime.InferenceSession(self._files[mode.split(",")[0]], options)
        names = [each.name for each in session.get_inputs()]
        return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


class OpenVino(Peer):
    def __init__(self, setup):
        import openvino

        super().__init__(setup)
        self.version, self.modes = openvino.__version__.split("-")[0], ["latency", "streams"]
        self._file = Path(setup["work"]) / ("int8.xml" if setup["int8"] else "default.xml")
        if self._file.exists():
            return
        model = openvino.convert_model(setup["onnx"])
        if setup["int8"]:  # weights and activations, as sentence-transformers has it done
            import nncf

            names = [each.any_name for each in model.inputs]
            samples = [inputs for _, inputs in self.batches(setup["calibration"], 1)]
            data = nncf.Dataset([{name: each[name] for name in names} for each in samples])
            kind = nncf.ModelType.TRANSFORMER
            model = nncf.quantize(model, data, model_type=kind, subset_size=len(samples))
        openvino.save_model(model, self._file, compress_to_fp16=False)

    @functools.cache  # noqa: B019
    def runner(self, mode):
        import openvino

        num_streams = self.threads if mode == "streams" else 1
        config = {"NUM_STREAMS": num_streams, "INFERENCE_NUM_THREADS": self.threads}
        model = openvino.compile_model(self._file, "CPU", config)
        names = [each.any_name for each in model.inputs]
        free = [model.create_infer_request() for _ in range(num_streams)]

        def run(inputs):
            request = free.pop()
            rows = request.infer({name: inputs[name] for name in names}, share_inputs=True)[0]
            free.append(request)
            return rows

        return run


ENGINES = {"Ebbtide": Ebbtide, "ONNX Runtime": OnnxRuntime, "OpenVINO": OpenVino}


def main():
    # Engines print, so the runner's pipe moves to a descriptor that they do not know.
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    setup = json.loads(sys.stdin.readline())
    engine = ENGINES[setup["engine"]](setup)
    print(json.dumps({"version": engine.version, "modes": engine.modes}), file=pipe, flush=True)
    for line in sys.stdin:
        job, seconds, vectors = json.loads(line), [], []
        for texts in job["calls"]:
            start = time.perf_counter()
            results = engine.embed(texts, job["mode"], job["batch_size"])
            seconds.append(time.perf_counter() - start)
            vectors += results
        answer = {"seconds": seconds, "vectors": np.array(vectors).tolist()}
        print(json.dumps(answer), file=pipe, flush=True)


if __name__ == "__main__":
    main()
