from llm_rl.cli.main import run

run()
