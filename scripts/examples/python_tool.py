"""Math with a Python interpreter as a tool. The model's programs run in the sandbox of docs/verifiers.md.

python dapo.py --preset gpu --model Qwen/Qwen2.5-1.5B-Instruct --reward scripts/examples/python_tool.py --max-turns 4
"""

import verify_code
import verify_math

INSTRUCTION = verify_math.INSTRUCTION
score = verify_math.score
extract = verify_math.extract
check_answer = verify_math.check_answer
check_setup = verify_code.check_setup  # refuses a machine on which the sandbox does not work


def python(code: str) -> str:
    """Run a Python program and return what it prints. Nothing is kept from one call to the next.

    Args:
        code: The whole program.
    """
    output = verify_code.run_python(code, cpu_seconds=5)
    if len(output) > 2000:  # a reply counts towards --max-new-tokens
        output = f"{output[:1000]}\n[...]\n{output[-1000:]}"
    return output or "The program printed nothing."


TOOLS = [python]
