"""Runs transformers' beam search over logprobs that come from somewhere else."""

import numpy as np
import torch
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel, StoppingCriteria
from transformers.modeling_outputs import CausalLMOutput


class Borrowed(PreTrainedModel, GenerationMixin):
    config_class = PretrainedConfig

    def __init__(self, logprobs_after, vocab_size):
        super().__init__(PretrainedConfig(vocab_size=vocab_size, num_hidden_layers=1))
        self.logprobs_after = logprobs_after
        self.anchor = torch.nn.Parameter(torch.zeros(1))  # gives the model a device

    def forward(self, input_ids, attention_mask=None, **ignored):
        rows = np.stack([self.logprobs_after(tuple(row)) for row in input_ids.tolist()])
        return CausalLMOutput(logits=torch.from_numpy(rows)[:, None])


class StopWhen(StoppingCriteria):
    def __init__(self, is_over, prompt_len):
        self.is_over = is_over
        self.prompt_len = prompt_len

    def __call__(self, input_ids, scores, **ignored):
        return torch.tensor([self.is_over(row[self.prompt_len :]) for row in input_ids.tolist()])


def transformers_beams(request, logprobs_after, vocab_size, is_over=None):
    """Returns the outputs, best first, and their length-normalised scores."""
    prompt, params = request.prompt_token_ids.tolist(), request.params
    result = Borrowed(logprobs_after, vocab_size).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        num_beams=request.beam.width,
        num_return_sequences=params.n,
        length_penalty=request.beam.length_penalty,
        max_new_tokens=params.max_tokens,
        min_new_tokens=params.min_tokens,
        eos_token_id=[*request.eos_token_ids, *params.stop_token_ids] or None,
        pad_token_id=vocab_size - 1,
        stopping_criteria=[StopWhen(is_over, len(prompt))] if is_over else None,
        do_sample=False,
        use_cache=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    lengths = (result.beam_indices >= 0).sum(dim=1).tolist()
    rows = zip(result.sequences.tolist(), lengths, strict=True)
    return [row[len(prompt) :][:length] for row, length in rows], result.sequences_scores.tolist()


def beams_of(answer, length_penalty):
    """An engine's answer in the same form."""
    choices = [answer.choices[index] for index in range(len(answer.choices))]
    scores = [choice.logprob / len(choice.tokens) ** length_penalty for choice in choices]
    return [choice.tokens for choice in choices], scores
