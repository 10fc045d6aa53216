from functools import cache

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from trial import Trial

from contenders import Reader

_tokenizer = cache(Tokenizer.from_file)


def decode(trial: Trial) -> Reader:
    tokenizer = _tokenizer(str(trial.workload.tokenizer / "tokenizer.json"))
    step, keep = DecodeStream(skip_special_tokens=True).step, trial.keep
    for ids in trial.start(list(trial.workload.ids) if trial.step == 1 else trial.id_steps()):
        keep(step(tokenizer, ids))
    trial.stop()
    return lambda: "".join(filter(None, trial.outputs))
