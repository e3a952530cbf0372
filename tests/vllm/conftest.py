import os

# vLLM's CUDA wheel runs on the CPU with these, and with the plugin in cpu_kernels/.
os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1")
os.environ.update(VLLM_MLA_DISABLE="1")

# Nothing may report usage, or listen beyond this machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
