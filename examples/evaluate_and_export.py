"""Compares a run's checkpoints with its starting model, exports the best checkpoint, and asks it a question.

Run it with: python examples/evaluate_and_export.py RUN_FOLDER NEW_MODEL_FOLDER
"""

import subprocess
import sys

from transformers import pipeline

import llm_rl

if __name__ == "__main__":
    run_folder, model_folder = sys.argv[1:]

    evaluation = llm_rl.evaluate(run_folder)
    print(evaluation)

    checkpoints = [result for result in evaluation.results if result["step"] > 0]  # step 0 is the starting model
    best = max(checkpoints, key=lambda result: result["score"])
    subprocess.run([sys.executable, "-m", "llm_rl", "export", best["target"], model_folder], check=True)

    chat = pipeline("text-generation", model_folder)
    conversation = chat([{"role": "user", "content": "What is 23 + 14?"}], max_new_tokens=32, do_sample=False)
    print(conversation[0]["generated_text"][-1]["content"])
