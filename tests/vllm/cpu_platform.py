from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    """vLLM's own would choose its back end for CPUs, and switch off chunked prompts and prefix caching."""

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend, settings = selected_backend.get_class(), attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=cls.get_device_capability(), **settings):
            raise ValueError(reasons)
        return ".".join(backend.full_cls_name())
