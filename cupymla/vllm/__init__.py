"""The attention back end that `vllm serve MODEL --attention-backend CUPYMLA` chooses. It exports no names."""

import vllm

_TRIED = "0.35.0", "0.36.0"
"""The back end extends classes that vLLM changes between any two releases."""

if vllm.__version__.partition("+")[0] not in _TRIED:  # vLLM gives an ImportError as the reason why it cannot start
    raise ImportError(
        f"vllm: expected version {' or '.join(_TRIED)}, got {vllm.__version__}, on which cupymla's back end is "
        f"untested and could be wrong. Install 'vllm=={_TRIED[-1]}', or leave out --attention-backend CUPYMLA"
    )
