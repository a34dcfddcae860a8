"""The repository that the server's tests share."""

import textwrap

from support import write_model

_IMPORTS = "import json, os, time\nfrom pathlib import Path\n"
_ONE_BY_ONE = """
    class TritonPythonModel:
        def execute(self, requests):
            return [
                pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in answer(r).items()])
                for r in requests
            ]

    def given(request, name="IN"):
        return pb_utils.get_input_tensor_by_name(request, name).as_numpy()
"""
_FLOATS = """
    input { name: "IN" data_type: TYPE_FP32 dims: -1 }
    output { name: "OUT" data_type: TYPE_FP32 dims: -1 }
"""
ECHO = 'def answer(request): return {"OUT": given(request)}'


def source(answer):
    """A model whose `answer(request)` returns arrays by name."""
    return _IMPORTS + textwrap.dedent(_ONE_BY_ONE) + textwrap.dedent(answer)


def write_echo(root, name="echo"):
    return write_model(root, name, source(ECHO), _FLOATS)


def write_large(root):
    """Answers with 20 MiB, whatever it is asked."""
    answer = 'def answer(request): return {"Y": np.ones(20 << 20, np.uint8)}'
    write_model(root, "large", source(answer))


def write_held(root):
    """Echoes once its folder has `open`, or notes there that it was cancelled."""
    answer = """
        def answer(request):
            folder = Path(json.loads(request.parameters())["folder"])
            (folder / "reached").touch()
            while not (folder / "open").exists():
                if request.is_cancelled():
                    (folder / "cancelled").touch()
                    break
                time.sleep(0.002)
            return {"OUT": given(request)}
    """
    write_model(root, "held", source(answer), _FLOATS)


def write_total(root):
    """The sum of A, B and C over a sequence so far."""
    answer = """
        totals = {}

        def answer(request):
            so_far = 0 if request.flags() & 1 else totals.pop(request.correlation_id())
            total = so_far + sum(given(request, name) for name in "ABC")
            if not request.flags() & 2:
                totals[request.correlation_id()] = total
            return {"OUT": total}
    """
    config = """
        max_batch_size: 8
        input { name: "A" data_type: TYPE_INT64 dims: 4 }
        input { name: "B" data_type: TYPE_INT64 dims: 4 }
        input { name: "C" data_type: TYPE_INT64 dims: 4 }
        output { name: "OUT" data_type: TYPE_INT64 dims: 4 }
        sequence_batching {
          max_sequence_idle_microseconds: 600000000
          oldest { max_candidate_sequences: 16 }
        }
    """
    write_model(root, "total", source(answer), config)


def write_words(root):
    """Streams each word. "fail" is an error, and "wait" lasts until it is cancelled."""
    model = """
        import threading

        FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

        def speak(request):
            sender = request.get_response_sender()
            for word in request.inputs()[0].as_numpy()[0].split(b" "):
                if word == b"fail":
                    error = pb_utils.TritonError("lost for words", pb_utils.TritonError.UNAVAILABLE)
                    return sender.send(pb_utils.InferenceResponse(error=error), FINAL)
                if word == b"wait":
                    while not sender.is_cancelled():
                        time.sleep(0.002)
                    Path(json.loads(request.parameters())["folder"], "cancelled").touch()
                elif word:
                    tensor = pb_utils.Tensor("WORD", np.array([word], object))
                    sender.send(pb_utils.InferenceResponse([tensor]))
            sender.send(flags=FINAL)

        class TritonPythonModel:
            def execute(self, requests):
                threading.Thread(target=speak, args=requests, daemon=True).start()
    """
    config = """
        input { name: "TEXT" data_type: TYPE_STRING dims: 1 }
        output { name: "WORD" data_type: TYPE_STRING dims: 1 }
        model_transaction_policy { decoupled: true }
    """
    write_model(root, "words", _IMPORTS + textwrap.dedent(model), config)


def write_report(root):
    """Says what its request looked like, and counts and logs the parameter `note`."""
    answer = """
        notes = pb_utils.MetricFamily("notes", "By text", pb_utils.MetricFamily.COUNTER)
        sizes = pb_utils.MetricFamily("sizes", "Of notes", pb_utils.MetricFamily.HISTOGRAM)

        def answer(request):
            parameters = json.loads(request.parameters())
            if note := parameters.get("note"):
                pb_utils.Logger.log_warn(note)
                notes.Metric(labels={"text": note}).increment(1)
                sizes.Metric(labels={}, buckets=[1, 1000]).observe(len(note))
            if "raise" in parameters:
                raise ValueError(parameters["raise"])
            trace = json.loads(request.trace().get_context() or "null")
            report = {"parameters": parameters, "trace": trace, "timeout": request.timeout()}
            return {"REPORT": np.array([json.dumps(report)], object)}
    """
    config = """
        input { name: "IN" data_type: TYPE_FP32 dims: -1 optional: true }
        output { name: "REPORT" data_type: TYPE_STRING dims: 1 }
    """
    write_model(root, "report", source(answer), config)


def write_all(root):
    for write in (write_echo, write_held, write_total, write_words, write_report):
        write(root)
    anything = "def answer(request): return {t.name(): t.as_numpy() for t in request.inputs()}"
    write_model(root, "anything", source(anything))
    config = """
        max_batch_size: 4
        input { name: "IN" data_type: TYPE_FP32 dims: 3 }
        output { name: "OUT" data_type: TYPE_FP32 dims: 3 label_filename: "labels.txt" }
    """
    (write_model(root, "scores", source(ECHO), config) / "labels.txt").write_text("cat\ndog\n")
