"""The drafter as a draft model of TensorRT-LLM's DFlash worker."""

from dflash_engine.hosts.tensorrt_llm.model import WorkerModel, register

__all__ = ["WorkerModel", "register"]
