# yaml-language-server: $schema=recipe.schema.json
# A 135M chat model learns to answer "What is 16 + 47?" within 32 tokens. Runs on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: arithmetic, eval: arithmetic}
rewards: [{type: math}]
sampling: {prompts_per_step: 12, group_size: 8, max_new_tokens: 32}
algorithm: {loss: {type: spo}, advantage: {type: grpo}, kl: {coef: 0.02}, minibatches: 2}
optimizer: {lr: 2e-5, schedule: cosine} # with model.lora, set lr to 3e-4
run: {steps: 20, save_every: 10, eval_every: 10}
