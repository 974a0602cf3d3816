"""Warn if an evaluation set shares text with a calibration set."""

from quantmill.corpus import overlap, windows
from quantmill.jobs.harness import Job, main
from quantmill.records.results import CorpusResult, OverlapResult

_NOTABLE_SHARE = 0.01


def run(job: Job) -> OverlapResult:
    tokens = {role: [window.tokens for window in windows.load(job.file(role))] for role in job.spec.parents}
    evaluation, template = tokens.pop("corpus"), job.result("corpus", CorpusResult).template_tokens
    shares = {
        job.spec.parents[role].key["corpus"]: overlap.shared_share(evaluation, calibration, template)
        for role, calibration in tokens.items()
    }
    warnings = [
        f"{job.spec.key['model']}: evaluation set {job.spec.key['corpus']} overlaps calibration set {name} in "
        f"{share:.0%} of its tokens, which flatters the variants calibrated on it; evaluate on other text"
        for name, share in shares.items()
        if share >= _NOTABLE_SHARE
    ]
    return OverlapResult(shares=shares, warnings=warnings)


if __name__ == "__main__":
    main(run)
