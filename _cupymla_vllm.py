"""cupymla's entry point in vLLM.

Every process of vLLM runs it, whichever back end is chosen. So it lies outside the package, whose import loads CuPy.
"""


def register() -> None:
    """Makes the name CUPYMLA known. vLLM imports `cupymla.vllm` only when that name is chosen."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        add = AttentionBackendEnum.register
    except (ImportError, AttributeError):  # a vLLM that takes no new names must still start
        return
    if "CUPYMLA" not in AttentionBackendEnum.__members__:
        add("CUPYMLA", "cupymla.vllm.backends.Backend")
