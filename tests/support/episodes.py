"""What must hold for every episode's export."""

from collections import Counter


def check_export(export, generations):
    """Before each masked id stand exactly the ids that the engine had, and each sampled id is in just one mask.

    `generations` has the prompt, the ids and the logprobs of each time that the engine ran, as it saw them.
    """
    trained = Counter()
    for sequence in export["sequences"]:
        ids, mask, logprobs = (sequence[key] for key in ("token_ids", "loss_mask", "logprobs"))
        assert len(ids) == len(mask) == len(logprobs)
        assert not any(logprob for logprob, bit in zip(logprobs, mask, strict=True) if not bit)
        left = {index for index, bit in enumerate(mask) if bit}
        for prompt, output, scores in generations:
            here = range(len(prompt), len(prompt) + len(output))
            is_here = ids[: here.stop] == [*prompt, *output] and logprobs[here.start : here.stop] == list(scores)
            if is_here and left.issuperset(here):
                left.difference_update(here)
                trained[tuple(prompt), tuple(output)] += 1
        assert not left, "these ids are in the mask, but no engine sampled them after what stands before them"
    sampled = Counter((tuple(prompt), tuple(output)) for prompt, output, _ in generations if output)
    assert {key: count for key, count in trained.items() if key[1]} == sampled
