from functools import cache

import splintr
from trial import Trial

from contenders import Reader

_tokenizer = cache(splintr.from_json)


def decode(trial: Trial) -> Reader:
    decoder = _tokenizer(str(trial.workload.tokenizer / "tokenizer.json")).streaming_decoder()
    if trial.step == 1:
        trial.run(decoder.add_token, list(trial.workload.ids), decoder.flush)
    else:
        trial.run(decoder.add_tokens, trial.id_steps(), decoder.flush)
    return lambda: "".join(filter(None, trial.outputs))
