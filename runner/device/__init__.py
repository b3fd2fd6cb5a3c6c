"""The phone back end: ExecuTorch's stock qnn_llama_runner, driven over adb."""
