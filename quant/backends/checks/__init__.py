"""Judges a replay against the model's data flow."""

from ..replay import KINDS, CheckedModel, Finding, Replay
from .entries import judge_entries
from .layers import fragile_layers, odd_widths, silent_floats, split_groups, unjudged_layers, unsigned_inputs
from .serving import mixed_experts, refused_schemes, unusual_kernels
from .smoothing import judge_mappings

_CHECKS = (
    judge_entries, fragile_layers, silent_floats, split_groups, odd_widths, unsigned_inputs, refused_schemes,
    mixed_experts,
)  # fmt: skip


def findings_of(found: Replay, subject: CheckedModel) -> list[Finding]:
    findings = found.findings + [finding for judge in _CHECKS for finding in judge(found, subject.facts)]
    findings += judge_mappings(found, subject)
    findings = [finding for finding in dict.fromkeys(findings) if finding.kind not in found.allowed]
    return sorted(findings, key=lambda finding: KINDS.index(finding.kind))


def warnings_of(found: Replay, subject: CheckedModel) -> list[str]:
    """What the user should know, though it is no mistake in the file."""
    return [*unjudged_layers(found, subject.facts), *unusual_kernels(found, subject.facts)]
