"""Stream a chat answer from `vllm serve MODEL --plugin mhc` with the OpenAI client."""

import argparse

from openai import OpenAI


def stream_answer(url: str, question: str, max_tokens: int) -> None:
    client = OpenAI(base_url=url, api_key="none")
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    stream_answer(args.url, args.question, args.max_tokens)
