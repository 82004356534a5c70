import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.record.internals import reference
from tests.record.internals.reference import SoftmaxAttention, assert_heads_match, record_call
from tests.record.models import LambdaModule
from torchember import torchEmber
from torchember.kernels.attention import measure_scaled_dot_product


def get_unobserved_attention(run):
    return {entry["module"]: entry for entry in run.stored.state["unobserved"] if entry["ttype"] == "attention"}


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "mixtral", "deepseek_v3"])
def test_heads_of_transformers_models_match_float64(name):
    eager_model, inputs = reference.build_transformer(name, "eager")
    expected = reference.capture_head_statistics(eager_model, **inputs)
    for model in (eager_model, reference.build_transformer(name, "sdpa")[0]):
        with torchEmber(model, every=1) as te:
            for step in range(2):  # the second call observes only the modules that the first one found
                te.mark(step=step)
                model(**inputs)
        heads = te.run.get_attention_stats()
        assert_heads_match(heads, np.tile(expected, (2, 1)))
        assert heads["head"].tolist() == [0, 1, 2, 3] * (len(heads) // 4)
        assert all(type(model.get_submodule(path)).__name__.endswith("Attention") for path in heads["module"])
        assert not heads["sampled"].any()
        assert not get_unobserved_attention(te.run)


def test_heads_of_torch_transformer_match_float64():
    model = nn.Transformer(16, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    source, target = torch.randn(3, 7, 16), torch.randn(3, 5, 16)
    masks = {"tgt_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)}
    masks["src_key_padding_mask"] = masks["memory_key_padding_mask"] = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    heads = record_call(model, source, target, **masks).get_attention_stats()
    assert_heads_match(heads, reference.capture_head_statistics(model, source, target, **masks))
    assert list(heads) == ["step", "module", "call", "head", "max_logit", "entropy", "sampled", "phase"]
    assert heads["module"].unique().tolist() == [
        "encoder.layers.0.self_attn",
        "decoder.layers.0.self_attn",
        "decoder.layers.0.multihead_attn",
    ]


@pytest.mark.parametrize("is_training", [True, False])
def test_multihead_attention_that_returns_its_weights(is_training):
    model, tokens = nn.MultiheadAttention(12, 3).train(is_training), torch.randn(5, 2, 12)
    heads = record_call(model, tokens, tokens, tokens).get_attention_stats()
    assert_heads_match(heads, reference.capture_head_statistics(model, tokens, tokens, tokens, need_weights=False))


@pytest.mark.parametrize("style", ["matmul", "einsum", "bmm", "fused"])
@pytest.mark.parametrize("context", ["plain", "autocast", "reentrant", "non_reentrant"])
def test_hand_written_attention_is_measured_once_and_training_is_unchanged(style, context):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer = SoftmaxAttention(style)

        def forward(self, inputs):
            if "reentrant" in context:
                return checkpoint(self.mixer, inputs, use_reentrant=context == "reentrant")
            with torch.autocast("cpu", enabled=context == "autocast"):
                return self.mixer(inputs)

    def compute_gradients():
        torch.manual_seed(1)
        for _ in range(2):
            model(inputs).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        return [*gradients, torch.get_rng_state()]

    model, inputs = Model(), (3 * torch.randn(3, 6, 8)).requires_grad_()
    expected_gradients = compute_gradients()
    with torchEmber(model, every=1) as te:
        assert all(map(torch.equal, compute_gradients(), expected_gradients, strict=True))
    for batch in range(2):
        heads = te.run.get_attention_stats("mixer", batch=batch)
        assert_heads_match(heads, model.mixer.compute_expected(inputs), 0.03 if context == "autocast" else 1e-5)
    row = te.run.stats("mixer", "output", batch=1).iloc[0]
    assert row["attn_max_logit"] == pytest.approx(heads["max_logit"].max())
    assert row["attn_min_entropy"] == pytest.approx(heads["entropy"].min())


def test_batches_of_a_step_merge_like_one_batch():
    model, inputs = SoftmaxAttention(), torch.randn(5, 6, 8)
    with torchEmber(model, every=1) as te:
        for chunk in inputs.split([1, 4]):
            model(chunk)
    assert_heads_match(te.run.get_attention_stats(), model.compute_expected(inputs), 1e-5)


def test_fused_arguments_match_float64():
    masks = [None, torch.rand(3, 1, 5, 7) > 0.6, torch.randn(5, 7), "causal"]  # some rows are fully masked
    for mask, key_heads, scale, key_batch in itertools.product(masks, (1, 2, 4), (None, 0.7), (1, 3)):
        query, key = 3 * torch.randn(3, 4, 5, 6), torch.randn(key_batch, key_heads, 7, 6)
        is_causal, mask = isinstance(mask, str), None if isinstance(mask, str) else mask
        sums = measure_scaled_dot_product(query, key, mask, is_causal=is_causal, scale=scale, head_count=4)
        expected = reference.summarize_logits(reference.compute_logits(query, key, mask, is_causal, scale))
        np.testing.assert_allclose(sums.finalize(sums.values.numpy())[:, :2], expected, rtol=1e-5)


def test_large_call_is_sampled_and_close_to_the_exact_values():
    query, key = 2 * torch.randn(2, 4, 4, 300, 8)
    model = LambdaModule(lambda _, query: functional.scaled_dot_product_attention(query, key, key, is_causal=True))
    heads = record_call(model, query).get_attention_stats()
    expected = reference.summarize_logits(reference.compute_logits(query, key, is_causal=True))
    assert heads["sampled"].all()
    assert (heads["max_logit"] <= expected[:, 0] + 1e-4).all()
    np.testing.assert_allclose(heads["max_logit"], expected[:, 0], rtol=0.4)
    np.testing.assert_allclose(heads["entropy"], expected[:, 1], rtol=0.1)


def test_scratch_memory_is_under_64_mb_at_32000_tokens():
    query = torch.ones(1, dtype=torch.bfloat16).expand(1, 4, 32_000, 128)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        sums = measure_scaled_dot_product(query, query[:, :2], None, is_causal=True, scale=None, head_count=4)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak_bytes = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
    assert 2**20 < peak_bytes < 64e6
    entropies = sums.finalize(sums.values.numpy())[:, 1]
    assert entropies.tolist() == pytest.approx([math.lgamma(32_001) / 32_000] * 4, rel=0.01)


def test_other_uses_of_softmax_are_not_attention():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.prototypes = nn.Parameter(torch.randn(5, 8))

        def forward(self, inputs):
            return (inputs @ inputs.mT).softmax(-1), (inputs @ self.prototypes.T).softmax(-1) @ self.prototypes

    assert record_call(Model(), torch.randn(2, 3, 8)).get_attention_stats().empty


@pytest.mark.parametrize("exclude", [None, "*attention*"])
def test_fused_inference_path_is_kept(exclude):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.attention_layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

        def forward(self, inputs):
            return self.attention_layer(self.attention(inputs, inputs, inputs)[0])

    model, inputs = Model().eval(), torch.randn(2, 5, 8)
    with torch.no_grad(), torchEmber(model, every=1, exclude=exclude) as te, torch.profiler.profile() as profile:
        model(inputs)
    names = [event.name for event in profile.events()]
    assert "aten::_transformer_encoder_layer_fwd" in names
    assert "aten::scaled_dot_product_attention" not in names
    assert "aten::baddbmm" not in names
    if not exclude:
        assert get_unobserved_attention(te.run)["attention"]["reason"] == "fused"


def test_hidden_attention_is_listed_with_the_reason_and_compiled_code_is_not_recompiled():
    @torch.library.custom_op("torchember_tests::vendor_attn", mutates_args=())
    def run_kernel(inputs: torch.Tensor) -> torch.Tensor:
        return inputs.clone()

    class LinearAttention(LambdaModule):
        pass

    graphs = []
    compiled = torch.compile(lambda inputs: inputs.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    model = nn.Sequential(
        LambdaModule(lambda _, inputs: run_kernel(inputs)),
        LinearAttention(lambda _, inputs: inputs.relu()),
        LinearAttention(lambda _, inputs: compiled(inputs)),
    )
    model(torch.randn(2, 4))
    unobserved = get_unobserved_attention(record_call(model, torch.randn(2, 4)))
    assert "vendor_attn" in unobserved["0"]["detail"]
    assert "No softmax attention" in unobserved["1"]["detail"]
    assert unobserved["2"]["reason"] == "compiled"
    assert len(graphs) == 1


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_no_function_mode_remains_after_an_exception(error_type):
    def raise_error(module, inputs):
        with torch.device("cpu"):
            module.attention(inputs)
        raise error_type

    root = LambdaModule(raise_error, attention=SoftmaxAttention())
    with torchEmber(root, every=1):
        with pytest.raises(error_type):
            root(torch.randn(2, 3, 8))
        assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_attention_that_starts_later_is_found_by_the_periodic_check(monkeypatch):
    def call_attention_later(module, inputs):
        return functional.scaled_dot_product_attention(inputs, inputs, inputs) if step else inputs

    monkeypatch.setattr("torchember.record.internals.collector.RECHECK_INTERVAL", 4)
    model = LambdaModule(call_attention_later)
    with torchEmber(model, every=1) as te:
        for step in range(6):
            te.mark(step=step)
            model(torch.randn(2, 3, 4))
    assert te.run.get_attention_stats()["step"].tolist() == [3, 4, 5]
