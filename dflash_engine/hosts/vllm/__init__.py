"""The vLLM plugin. Every vLLM process imports this module, whether or not it drafts, so it stays light."""

import logging
from importlib.metadata import version

METHOD = "dflash_engine"
TESTED = "0.36"


def seam_error(cause: object) -> str:
    return (
        f"{METHOD} cannot run in vLLM {version('vllm')}, whose speculator interface is not that of "
        f"vLLM {TESTED} ({cause}): install vllm=={TESTED}.* or a newer dflash-engine"
    )


def register() -> None:
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError as error:
        # Raising would stop a vLLM that was not asked to use us. It refuses the method's name by itself.
        logging.getLogger(__name__).warning(seam_error(error))
        return
    register_speculative_method(METHOD, f"{__name__}.config.Config")
