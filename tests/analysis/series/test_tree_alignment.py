"""The pairing of two module trees, on real models."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from torchember.analysis.series.tree_alignment import ModuleTree, align_trees
from torchember.model.tree import build_tree, serialize_tree


def describe(model, labels=None, **evidence):
    return ModuleTree(serialize_tree(build_tree(model), labels), **evidence)


def build_named(**modules):
    return nn.Sequential(OrderedDict(modules))


def build_block(width=8):
    mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    attention = build_named(qkv=nn.Linear(width, 3 * width), out=nn.Linear(width, width))
    return build_named(norm1=nn.LayerNorm(width), attention=attention, norm2=nn.LayerNorm(width), feed_forward=mlp)


def assert_pairs_identical_objects(reference, candidate):
    """The models share module objects, so object identity is the expected alignment."""
    paths = {module: path for path, module in candidate.named_modules()}
    expected = {path: paths[module] for path, module in reference.named_modules() if module in paths}
    assert align_trees(describe(reference), describe(candidate)) == {"": "", **expected}
    assert align_trees(describe(candidate), describe(reference)) == {"": ""} | {b: a for a, b in expected.items()}


@pytest.mark.parametrize("inserted", [nn.Identity(), nn.Dropout(), nn.BatchNorm1d(8), nn.LayerNorm(8), nn.Tanh()])
def test_insertion_and_removal_at_every_index(inserted):
    mlp = [nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)]
    for layers in (mlp, [build_block() for _ in range(3)]):
        for index in range(len(layers) + 1):
            assert_pairs_identical_objects(
                nn.Sequential(*layers), nn.Sequential(*layers[:index], inserted, *layers[index:])
            )


def test_regrouped_and_renamed_layers():
    layers = [nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)]
    regrouped = build_named(body=nn.Sequential(nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:4])), head=layers[4])
    assert_pairs_identical_objects(nn.Sequential(*layers), regrouped)
    shifted = build_named(fc1=layers[0], fc2=layers[2], fc3=layers[4])
    assert_pairs_identical_objects(build_named(fc1=layers[0], fc2=layers[4]), shifted)


def test_names_pair_reordered_layers_inside_a_shifted_block():
    block = build_block()
    post_norm = build_named(**{name: getattr(block, name) for name in ("attention", "norm1", "feed_forward", "norm2")})
    pairs = align_trees(describe(build_named(block=block)), describe(build_named(block=post_norm)))
    assert all(path == candidate_path for path, candidate_path in pairs.items())
    assert len(pairs) == len(list(block.modules())) + 1


def test_replaced_layers_and_other_widths_are_paired():
    reference = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))
    candidate = nn.Sequential(nn.Identity(), nn.Linear(4, 16), nn.RMSNorm(16), nn.GELU(), nn.Linear(16, 2))
    assert align_trees(describe(reference), describe(candidate)) == {"": "", "0": "1", "1": "2", "2": "3", "3": "4"}


@pytest.mark.parametrize("name", ["feed_forward", "mixture"])
def test_dense_layer_is_not_paired_with_an_expert_or_router(name):
    def build_sparse_block(name):
        *layers, _ = build_block().named_children()
        experts = nn.ModuleList(build_block().feed_forward for _ in range(3))
        mixture = nn.ModuleDict({"gate": nn.Linear(8, 3), "experts": experts})
        return build_named(**dict(layers), **{name: mixture})

    dense, sparse = describe(build_block()), describe(build_sparse_block(name))
    shared_paths = ["", "norm1", "attention", "attention.qkv", "attention.out", "norm2"]
    expected = {path: path for path in [*shared_paths, *{name} & {"feed_forward"}]}
    assert align_trees(dense, sparse) == align_trees(sparse, dense) == expected
    assert align_trees(describe(build_sparse_block("moe")), sparse)["moe.experts.2.0"] == f"{name}.experts.2.0"


def test_labels_and_fingerprints_tell_equal_layers_apart():
    short, long = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(count))) for count in (2, 3))
    assert align_trees(describe(short), describe(long)) == {"": "", "0": "0", "1": "1"}
    assert align_trees(describe(short, {"0": "a"}), describe(long, {"1": "a"})) == {"": "", "0": "1", "1": "2"}
    reference, candidate = describe(short, fingerprints={"1": 0.5}), describe(long, fingerprints={"2": 0.5})
    assert align_trees(reference, candidate) == {"": "", "0": "0", "1": "2"}


def test_call_order_overrides_definition_order():
    reference, candidate = (
        build_named(a=nn.Linear(4, 4), b=nn.Linear(4, 4)),
        build_named(y=nn.Linear(4, 4), x=nn.Linear(4, 4)),
    )
    pairs = align_trees(describe(reference, call_order=["", "a", "b"]), describe(candidate, call_order=["", "x", "y"]))
    assert pairs == {"": "", "a": "x", "b": "y"}


def test_transformers_gpt2_pairs_with_a_gpt_of_other_names_and_types():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50, n_positions=16)
    reference = transformers.GPT2LMHeadModel(config)
    candidate = build_named(
        tokens=nn.Embedding(50, 8),
        positions=nn.Embedding(16, 8),
        blocks=nn.ModuleList([build_block(), build_block()]),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 50, bias=False),
    )
    call_order = []
    for path, module in reference.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: call_order.append(path))
    reference(torch.zeros(1, 4, dtype=torch.long))
    candidate_order = [path for path, _ in candidate.named_modules()]
    pairs = align_trees(describe(reference, call_order=call_order), describe(candidate, call_order=candidate_order))
    block = {"": "", ".ln_1": ".norm1", ".attn": ".attention", ".attn.c_attn": ".attention.qkv", ".ln_2": ".norm2"}
    block |= {".attn.c_proj": ".attention.out", ".mlp": ".feed_forward", ".mlp.c_fc": ".feed_forward.0"}
    block |= {".mlp.act": ".feed_forward.1", ".mlp.c_proj": ".feed_forward.2"}
    expected = {"": "", "transformer.wte": "tokens", "transformer.wpe": "positions", "transformer.h": "blocks"}
    expected |= {"transformer.ln_f": "norm", "lm_head": "head"}
    expected |= {f"transformer.h.{index}{a}": f"blocks.{index}{b}" for index in range(2) for a, b in block.items()}
    assert pairs == expected


def test_ten_thousand_modules_with_a_renamed_container_and_an_insertion():
    blocks = [build_block() for _ in range(1000)]
    reference = build_named(encoder=nn.Sequential(*blocks))
    candidate = build_named(trunk=nn.Sequential(*blocks[:400], nn.Dropout(), *blocks[400:]))
    pairs = align_trees(describe(reference), describe(candidate))
    assert len(pairs) == 10_002
    assert (pairs["encoder.399.norm2"], pairs["encoder.400.norm1"]) == ("trunk.399.norm2", "trunk.401.norm1")
