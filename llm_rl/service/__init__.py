"""`llm-rl serve`: a job API in OpenAI's shape, its queue, and a page to watch runs. It never imports torch."""
