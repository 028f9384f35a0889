import json
import re

from calculator import multiply
from openai import AsyncOpenAI

FACTORS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOL = {"name": "multiply", "description": "Multiplies two whole numbers.", "parameters": FACTORS}


async def play(endpoint, row: dict) -> float:
    messages, notes = [{"role": "user", "content": row["prompt"]}], []
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for _ in range(3):
            reply = await client.chat.completions.create(
                model=endpoint.model,
                messages=messages,
                tools=[{"type": "function", "function": TOOL}],
            )
            if not (message := reply.choices[0].message).tool_calls:
                break
            messages.append(message)
            for call in message.tool_calls:
                try:
                    result = multiply(
                        **{k: int(v) for k, v in json.loads(call.function.arguments).items()}
                    )
                    notes.append(f"{call.function.arguments} gave {result}")
                except (TypeError, ValueError) as error:
                    result = error
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        if reply.choices[0].finish_reason == "length":
            return 0.0
        # The history gives way to notes, so this call is a second sequence of the same sample.
        summary = "\n".join([row["prompt"], *notes, "Give the result alone."])
        stream = await client.chat.completions.create(
            model=endpoint.model, messages=[{"role": "user", "content": summary}], stream=True
        )
        answer = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    return float(re.findall(r"\d+", answer.replace(",", ""))[-1:] == [str(row["answer"])])
