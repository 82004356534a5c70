"""Rules on attention heads and expert routing."""

import numpy as np

from torchember.analysis.diagnosis.finding import (
    Finding,
    build_location_fields,
    format_other_layers,
    format_series_name,
)
from torchember.analysis.diagnosis.history import History
from torchember.analysis.diagnosis.onset import find_persistent_starts, get_column_onset
from torchember.analysis.diagnosis.series_matrix import INITIAL_RECORD_COUNT, compute_median
from torchember.schema.statistics import ATTENTION, EXPERTS
from torchember.store.read.stored_run import Series

# Healthy models have single heads that attend to one key, such as the previous token. So a layer has collapsed if most
# of its heads are sharp, or if one has extreme logits. Pretrained heads can have both, so the logits must have grown.
MIN_SHARP_LOGIT, MIN_EXTREME_LOGIT, MIN_LOGIT_GROWTH = 30, 1000, 10
MAX_SHARP_ENTROPY = 0.5  # nats
_SOLVED_LOSS_RATIO = 0.1  # a task that is solved this well, such as copying or sorting, may need sharp attention

COLLAPSED_TOKEN_FRACTION = 0.95
_MIN_TOKENS_PER_EXPERT = 8  # since the onset; fewer could all go to a few experts by chance
_MAX_LISTED_EXPERTS = 4


def check_attention_logit_growth(history: History) -> Finding | None:
    """Find the first layer whose logits have grown until its attention stays on single keys."""
    collapses = []
    for series in _list_series_reaching(history, "attn_max_logit", MIN_SHARP_LOGIT):
        heads = history.read_indexed(series, ATTENTION)
        logits, entropies = heads["max_logit"], heads["entropy"]
        is_valid = ~np.isnan(logits).all(axis=0)
        initial_logits = logits[:, is_valid.argmax()]
        has_grown = logits >= MIN_LOGIT_GROWTH * np.abs(initial_logits)[:, None]
        is_sharp = has_grown & (logits >= MIN_SHARP_LOGIT) & (entropies <= MAX_SHARP_ENTROPY)
        is_collapsed = (is_sharp.mean(axis=0) > 0.5) | (is_sharp & (logits >= MIN_EXTREME_LOGIT)).any(axis=0)
        for column in find_persistent_starts(history.selected_steps, is_collapsed[None], is_valid[None]).values():
            peaks = np.where(is_sharp, logits, 0)[:, column:].max(axis=1)
            head = int(peaks.argmax())
            evidence = {
                "head": head,
                "max_logit": float(peaks[head]),
                "initial_max_logit": float(initial_logits[head]),
                "entropy": float(compute_median(entropies[head, column:])),
            }
            collapses.append((column, series, evidence))
    if not collapses:
        return None
    column, series, evidence = min(collapses, key=lambda collapse: (collapse[0], -collapse[2]["max_logit"]))
    onset, affected = get_column_onset(history, column), [other for _, other, _ in collapses]
    _, losses = history.get_scalar("loss")
    is_solved = len(losses) and 0 <= compute_median(losses[-INITIAL_RECORD_COUNT:]) < _SOLVED_LOSS_RATIO * losses[0]
    return Finding(
        rule="attention_logit_growth",
        severity="info" if is_solved else "warning",
        **build_location_fields(series, onset, affected),
        stat="attn_max_logit",
        message=(
            f"{format_series_name(series)}: attention has collapsed {onset.since_phrase}; the logits of head "
            f"{evidence['head']} grew from {evidence['initial_max_logit']:,.1f} to {evidence['max_logit']:.4g} "
            f"and its entropy is {evidence['entropy']:.2f}{format_other_layers(series, affected)}"
        ),
        cause="The queries and keys grew until each query attends to one key, where softmax passes almost no gradient.",
        advice=(
            "Normalize the queries and keys (QK-norm), or cap the logits. Otherwise lower the learning rate, lengthen "
            "the warmup, or add weight decay."
        ),
        evidence=evidence,
    )


def check_router_collapse(history: History) -> Finding | None:
    """Find the first router that keeps sending nearly all tokens to the same few experts."""
    collapses = []
    for series in _list_series_reaching(history, "expert_max_load", 2 * COLLAPSED_TOKEN_FRACTION - 1e-3):
        counts = history.read_indexed(series, EXPERTS)["token_count"]
        is_valid, counts = np.nansum(counts, axis=0) > 0, np.nan_to_num(counts)
        for column in find_persistent_starts(
            history.selected_steps, _is_collapsed(counts)[None], is_valid[None]
        ).values():
            # With one task or domain per batch, each step can use few experts while the run uses all of them.
            totals = counts[:, column:].sum(axis=1)
            if totals.sum() >= _MIN_TOKENS_PER_EXPERT * len(totals) and _is_collapsed(totals):
                collapses.append((column, series, totals / totals.sum()))
    if not collapses:
        return None
    column, series, fractions = min(collapses, key=lambda collapse: collapse[0])
    onset, affected = get_column_onset(history, column), [other for _, other, _ in collapses]
    experts = np.argsort(-fractions, kind="stable")
    experts = experts[: np.searchsorted(np.cumsum(fractions[experts]), COLLAPSED_TOKEN_FRACTION) + 1]
    return Finding(
        rule="router_collapse",
        **build_location_fields(series, onset, affected),
        stat="expert_max_load",
        message=(
            f"{format_series_name(series)}: the router sends {fractions[experts].sum():.0%} of the tokens to "
            f"{_format_experts(experts)} of {len(fractions):,} {onset.since_phrase}"
            f"{format_other_layers(series, affected)}"
        ),
        cause="Only the selected experts improve, so the router selects them even more, and the others stop training.",
        advice=(
            "Add a load-balancing loss or raise its weight, or balance with a bias per expert. A router z-loss, "
            "routing noise and a lower learning rate for the router also help."
        ),
        evidence={"expert": int(experts[0]), "load": float(fractions[experts[0]] * len(fractions))},
    )


def _list_series_reaching(history: History, stat: str, threshold: float) -> list[Series]:
    matrix = history.get_matrix("output")
    return matrix.select_series((matrix[stat] >= threshold).any(axis=1)).series


def _is_collapsed(counts: np.ndarray) -> np.ndarray:
    """Return whether a quarter of the experts (the first axis), or two of four or more, have nearly all tokens."""
    few_count = max(len(counts) // 4, min(len(counts) // 2, 2))
    return np.sort(counts, axis=0)[-few_count:].sum(axis=0) >= COLLAPSED_TOKEN_FRACTION * counts.sum(axis=0)


def _format_experts(experts: np.ndarray) -> str:
    if len(experts) > _MAX_LISTED_EXPERTS:
        return f"{len(experts):,} experts"
    return f"expert{'s' * (len(experts) > 1)} {', '.join(map(str, experts))}"
