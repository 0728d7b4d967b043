"""Checkpoints that the tests run. Any other hub id or folder can be loaded too; the checks say what holds of it."""

TESTED_MODELS = {
    "openai-community/gpt2": "text",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "text, chat template",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "text and images, chat template",
}
