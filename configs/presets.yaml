# Preset name: Hugging Face model id.
phi_4_mini: microsoft/Phi-4-mini-instruct
phi_4: microsoft/phi-4
phi_3_5_mini: microsoft/Phi-3.5-mini-instruct
phi_3_mini_4k: microsoft/Phi-3-mini-4k-instruct
phi_3_mini_128k: microsoft/Phi-3-mini-128k-instruct
phi_3_medium_4k: microsoft/Phi-3-medium-4k-instruct
phi_3_medium_128k: microsoft/Phi-3-medium-128k-instruct
phi_2: microsoft/phi-2
phi_1_5: microsoft/phi-1_5
smollm2_135m: HuggingFaceTB/SmolLM2-135M-Instruct
