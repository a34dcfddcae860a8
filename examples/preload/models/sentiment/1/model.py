"""How likely a text is to be positive, by DistilBERT. It knows nothing of forks or threads."""

import json

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        weights = json.loads(args["model_config"])["parameters"]["weights"]["string_value"]
        self.tokenizer = AutoTokenizer.from_pretrained(weights)
        self.network = AutoModelForSequenceClassification.from_pretrained(weights).eval()

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        column = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
        texts = [text.decode(errors="replace") for text in column.ravel()]
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            positive = self.network(**tokens).logits.softmax(dim=1)[:, 1:]
        return pb_utils.InferenceResponse([pb_utils.Tensor("POSITIVE", positive.numpy())])
