"""The math verifier, against tables of model-labelled pairs and against published data sets."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import verify_math
import verify_mixed
from plain_rlvr.verifiers import dapo_strings, last_number
from score import Pool

ROOT = Path(__file__).resolve().parents[2]

# Each line is `reference | final answer`.
EQUAL = r"""
    7 | 007
    1234567 | 1,234,567
    1234567 | 1\,234\,567
    1234567 | 1 234 567
    45,\!000 | 45{,}000.00
    -3 | –3
    3.5 | 3 1/2
    3.5 | 3½
    -2\frac{1}{4} | -2.25
    \frac{5}{6} | 0.8\overline{3}
    -\frac{2}{7} | \frac{-2}{7}
    \frac{2}{7} | \frac 27
    0.00042 | 4.2e-4
    6 × 10^(-3) | 6\cdot 10^{-3}
    0.001 | 10⁻³
    2500000 | 2.5 million
    2500000 | \$2.5 \text{ million}
    9 | nine
    3 | 3rd
    15 | \$15.00
    \$15 | 15 dollars
    15 | 15 m
    15 | 15cm
    15 | 15 red marbles in total
    15 | 15 (marbles)
    15 | 15 m/s^2
    15 | She is left with 15 marbles.
    15 | The final answer is $15$
    8 \text{ square feet} | 8\ \mathrm{ft}^2
    60 \text{ mph} | 60 miles per hour
    2 \text{ hours} | 2 h
    4\sqrt{3} | \sqrt{48} \text{ cm}
    16\pi | 16π square units
    72^\circ | 72°
    72^{\circ} | 72 degrees
    20 | 20^\circ\text{C}
    40 | 40\%
    40\% | 0.4
    40\% | 40 percent
    33\frac{1}{3}\% | \frac13
    1101_2 | 1101_{2}
    1101_2 | 1101
    \text{4:30 p.m.} | 04:30 PM
    2:3 | \frac{2}{3}
    \text{Tuesday} | tuesday
    \text{Yes} | \textbf{Yes.}
    \text{ellipse} | an ellipse
    \text{no} | No
    B | \textbf{(B)}
    \text{(B)} | (B) 14
    \text{A, D} | D and A
    4, -9 | x = -9 \text{ or } x = 4
    4, -9 | x_1 = -9, x_2 = 4
    4, 9, 11 | 11, 4, and 9
    120,240 | 240, 120
    \{4, 9\} | {9, 4}
    \pm 6 | 6, -6
    \frac{1 \pm \sqrt{5}}{2} | \frac{1-\sqrt5}{2}, \frac12 + \frac{\sqrt5}{2}
    \{1 \pm \sqrt{2}, 0\} | 0, 1 - \sqrt{2}, 1 + \sqrt{2}
    (\pm 1, \pm 2) | (1,2), (1,-2), (-1,2), (-1,-2)
    (5,100) | (5, 100)
    (5, -1) | x = 5, y = -1
    (5, -1) | (x, y) = (5, -1)
    a = 5, b = -1 | b = -1, a = 5
    (5, -1, 2) | \langle 5, -1, 2 \rangle
    (1,2), (4,3) | (x,y) \in \{(4,3), (1,2)\}
    \emptyset | ∅
    \emptyset | \text{no solution}
    (-\infty, \infty) | \mathbb{R}
    [4, \infty) | x ≥ 4
    t > -2 | (-2, +∞)
    3 \geqslant k > 1 | (1, 3]
    k < \frac{1}{2} | 0.5 > k
    0^\circ < \theta < 90^\circ | (0, 90)
    (-\infty, 1) \cup [2, \infty) | x \ge 2 \text{ or } x < 1
    a \le -2 or a = 1 | (-\infty, -2] \cup \{1\}
    (-\infty, 2) \cup (2, \infty) | x \neq 2
    (-\infty, 2) \cup (2, \infty) | \mathbb{R} \setminus \{2\}
    [0, 3] | [0, 1] \cup [1, 3]
    \{x \mid 1 < x \le 4\} | (1, 4]
    \begin{pmatrix} 2 \\ -1/2 \end{pmatrix} | \begin{bmatrix}2\\-0.5\end{bmatrix}
    \begin{pmatrix} 2 \\ 7 \end{pmatrix} | (2, 7)
    \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | \left[\begin{array}{cc} 1 & 2 \\ 3 & 4 \end{array}\right]
    \begin{pmatrix} 1/2 \\ 1 \end{pmatrix} | \frac{1}{2}\begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \frac{n(n+1)}{2} | \frac{n^2 + n}{2}
    ad - bc | -cb + da
    2ab | 2 ba
    xyz | zxy
    6 | 2(3)
    2 m | m + m
    f(x) = x + c | f(x) = c + x \text{ for any constant } c
    f(x) = 1 | f(x) \equiv 1
    y' = 6x | 6x
    S_{\triangle PQR} = 6 | 6
    k > \frac{2}{e} | (2e^{-1}, \infty)
    \frac{\sqrt{2}}{2} < e < 1 | (\frac{1}{\sqrt{2}}, 1)
    \frac{1}{6} | 0.1666...
    D | Option D
    4 | 4 left over
    20 | 2\binom{5}{2}
    x + 1.5 | 1\frac{1}{2} + x
    18 | $18 a day
    \frac{\sqrt{2}}{2} | 1/sqrt(2)
    \sqrt{3 + 2\sqrt{2}} | 1 + \sqrt{2}
    2^{n+1} | 2*2^n
    x^2 - 1 | x**2 - 1
    x^2 - 1 | (x − 1)(x + 1)
    2i | (1 + i)^2
    \sin 2x | 2\sin x\cos x
    \frac{1}{2} | \sin 30^\circ
    3 | \log_2 8
    120 | 5!
    10 | \binom{5}{2}
    \lfloor n/2 \rfloor | \left\lfloor \frac{n}{2} \right\rfloor
    \alpha + \beta | β + α
    a_n = 3n | a_{n} = 3 n
    y = 4x - 1 | 4x - y - 1 = 0
    x + 2y = 3 | 2x + 4y - 6 = 0
    x + y < 1 | 1 - y > x
    \frac{x^2}{4} + y^2 = 1 | x^2 + 4y^2 = 4
    \sqrt{2} | \sqrt{2} \approx 1.41
    32 | 2^5 = 32
    \frac{3}{4} | 0.75 \text{ or } \frac{3}{4}
    2^{2^{2009}} | 2^{ 2^{2009} }
    2.5E+3 | \frac{10^4}{4}
    10^{-7} | 1e-07
    3 v(0) | v(0) + 2v(0)
    x(t) + 1 | 1 + x(t)
    y'' + y = 0 | y^{\prime\prime} = -y
    \dot{x} + 2x = 0 | x′ = -2x
    \ddot\theta + \theta = 0 | \ddot{\theta} = -\theta
    y' - 2y = 0 | \frac{dy}{dx} = 2y
    y''(t) + y(t) = 0 | \frac{d^2y}{dt^2}(t) = -y(t)
    H | (H) 5 J
    I | Option I
    3 | 3 + 0i
    0 | It is 0
    84 | 7 dozen
    700000 | 7 hundred thousand
    4.7 | 4.7\,\text{k}\Omega
    4.7 \mathrm{~k} \Omega | 4.7 kΩ
    330 | 330Ω
    22 | 22\mu\mathrm{F}
    0.5 \mu m | 0.5 µm
    5890 | 5890 Å
    5890 \AA | 5890\,\mathring{A}
    0.8 | 0.8R_{\odot}
    0.8 L_\odot | 0.8\,\mathrm{L}_{\odot}
    9.8 \text{ m/s}^2 | 9.8\,\mathrm{m\,s^{-2}}
    9.8 | 9.8 m s^{-2}
    9.8 | 9.8\,\frac{\text{m}}{\text{s}^2}
    8.3 | 8.3\ \text{J}\cdot\text{mol}^{-1}\cdot\text{K}^{-1}
    13.6 | 13.6 eV
    13.6 \text{ eV} | 13.6\,{\rm eV}
    5 \text{ J} | 5 joules
    15 | 15 m north
    4 | 4 p.m.
    2\Omega | 2 \Omega
    2 \mu m | 2m\mu
    \frac{1}{2} m g h | \frac{mgh}{2}
    9.8 \text{ m/s}^2 | 9.8 meters per second squared
    9.8 \text{ m/s}^2 | 9.8 \text{ m/s/s}
    5 \text{ m/s} | 5 \text{ ms}^{-1}
    30 \text{ km/h} | 30 kilometers an hour
    8 \text{ J/(mol K)} | 8\ \text{J}\cdot\text{K}^{-1}\cdot\text{mol}^{-1}
    2 \text{ g/cm}^3 | 2 grams per cubic centimeter
    14 \text{ lb/in}^2 | 14 pounds per square inch
    6 \text{ N} | 6 newtons
    2 \text{ L} | 2 liters
    20^\circ | 20^\circ\text{C}
    20^\circ F | 20 degrees Fahrenheit
    15 \text{ m} | 15 m north
    15 \text{ cm} | 15 cm in length
    \$18 | 18 dollars for the week
    5\% | 5\% \text{ per year}
    5 \text{ cm}^2 | 5 square units
    \$5/\text{hour} | 5 dollars an hour
    B | The answer is (B) 14
    14 | The answer is (B) 14
    A | (A) I
    14 | \textbf{(B)}\ 14
    14 | \text{(B) } 14 \text{ cm}
    14 | \mathrm{(B)}\,14
    14 | (\text{B})\ 14
    14 | \text{B: 14}
    14 | B. 14
    14 | B) 14
    14 | (b) 14
    14 | Option B: 14
    -\frac12 | \textbf{(A) }-0.5
    (1, 2) | (D) (1, 2)
    1, 3 | (E) x = 1 or x = 3
    \text{plane} | \text{(C) Plane}
    C: \pm 3 | 3, -3
    C: \pm 3 | C
    C: \pm 3 | (C) \pm 3
    \textbf{(D)}\ 2\sqrt{3} | \sqrt{12}
"""
DIFFERENT = r"""
    7 | 70
    7 | 7.0001
    7 | -7
    7 | 7x
    7 | 7m
    7 | 7i
    7 | 7\pi
    7 | 7 xy
    7 | 7 thousand
    7 | 7 squared
    7 | 7 millions
    7 | 7 and a half
    7 | 7 or more
    7 | 7 or eight
    7 | 7 is wrong
    7 | at least 7
    7 | less than 7
    7 | anything but 7
    7 | It cannot be 7
    7 | negative 7
    7 | the square root of 7
    7 | x > 7
    7 | x \neq 7
    7 | 6 = 7
    7 | 2x + 1 = 7
    7 | 6-7
    7 | 6 7
    7 | \pm 7
    7 | 7, 8
    7 | (7, 7)
    7 | 7 apples and 3 pears
    7 | 7 \text{ (or 8)}
    22 | 2²
    \frac{11}{2} | 1 1/2
    \frac{2}{3} | 0.666667
    \sqrt{2} | 1.41421356237
    10^{-30} | 10^{-31}
    \pi \cdot 10^{-40} | 0
    3^{500} | 3^{500} + 1
    \frac{1}{0} | \frac{2}{0}
    40\% | 0.4\%
    40 | 4000
    0.4 | 40
    5 \text{ cm} | 5 \text{ m}
    5 \text{ cm}^2 | 5 \text{ cm}^3
    \$5 | 5 cents
    1101_2 | 1101_3
    4:30 | 2:15
    \text{4:30 p.m.} | 4:30 a.m.
    \text{June 20} | July 20
    \text{listen} | silent
    tea | eat
    BAC | ABC
    \text{even} | not even
    B | (B) or (C)
    B | A, B
    4, 9 | 4
    4, 9 | 4, 9, 11
    4, 4, 9 | 4, 9, 9
    4, 9 | (4, 9)
    1,000 | 1, 0
    (4, 9) | 9, 4
    (5, -1) | x = -1, y = 5
    a = 5, b = -1 | a = -1, b = 5
    a = 5, b = -1 | -1, 5
    x = 5 | y = 5
    x = 5 | x \le 5
    [4, \infty) | x > 4
    (1, 3) | [1, 3]
    (1, 3) | 1 < x > 3
    x < 1 | y < 1
    (0, 1) \cup (1, 2) | (0, 2)
    \begin{pmatrix} 1 & 2 \end{pmatrix} | \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | (1, 2, 3, 4)
    R - r | 0
    x | \sqrt{x^2}
    5 | (2)(3)
    x + y < 1 | x + y > 1
    x + 2y = 3 | 3
    x + 2y = 3 | 0 = 0
    55 | \sum_{k=1}^{10} k
    \frac{1}{2} | \int_0^1 x dx
    1e3 | 3e
    1e-3 | e - 3
    x(0) | 0
    E(2) | 2E
    x_1' | x_1
    v(t) | tv
    T(1/2) | \frac{T}{2}
    y'' + y = 0 | y' + y = 0
    y' = 2y | y = 2y'
    \frac{dy}{dx} - 2y = 0 | \frac{dy}{dt} = 2y
    F | (F) and (H)
    G | (H) 14
    0 | not 0
    0 | nor (0)
    0 | 0, no
    0 | 0 no
    7 | 7 dozen
    7 | 7 lakh
    7 | 7 thousandths
    7 | 7k
    700 | 7 hundred thousand
    6 \mu\text{m} | 6 \text{ m}
    6 \mu\text{m} | 6 \text{ nm}
    47 \Omega | 47 \text{ k}\Omega
    5 \text{ mV} | 5 \text{ MV}
    5 \text{ J} | 5 \text{ kJ}
    2 M_\odot | 2 R_\odot
    2\Omega | 2
    2 \mu | 2
    2 \Omega t | 2
    2 \mu m g | 2
    2 G M_\odot | 2
    2 V | 2
    \frac{3}{2} pV | 1.5
    \frac{1}{2} m v^{2} | 0.5
    \frac{1}{2} m g h | \frac{1}{2} m g
    3 m / k | 3
    5 \text{ m/s} | 5 \text{ m}
    5 m | 5 m/s
    9.8 m/s^2 | 9.8 m/s
    5 \text{ s}^{-1} | 5 \text{ s}
    5 \text{ m/s} | 5 \text{ s/m}
    5 \text{ m/s} | 5 \text{ m s}
    60 \text{ mph} | 60 miles
    60 \text{ km/h} | 60 hours
    2 \text{ g/cm}^3 | 2 \text{ g/cm}^2
    8 \text{ J/K} | 8 \text{ J}
    8 \text{ kJ/mol} | 8 \text{ kJ}
    6 \text{ N m} | 6 \text{ N}
    6 \text{ N} | 6 \text{ kg}
    6 \text{ kWh} | 6 \text{ kW}
    5 \text{ J} | 5 watts
    20^\circ C | 20^\circ F
    15 m north | 15 m south
    \$18 \text{ per hour} | \$18 \text{ per day}
    25 \text{ apples} | 25\%
    5 \text{ cubic units} | 5 square units
    C | (C) is wrong
    14 | (C) 18
    14 | (B) 14 or (C) 18
    14 | (A) 9 (B) 14
    14 | (A) (B) 14
    14 | (B) not 14
    14 | B
    B | A:B
    B | (A) B
    A | A:B
    5 | A: 5, B: 6
    C: \pm 3 | (B) \pm 3
    C: \pm 3 | (C) 3
    C: \pm 3 | B
    42 | 9^{9^{9^{9}}}
    42 | 9**9**9**9
    42 | (10^{9})!
    42 | ((9^{9999})^{9999})^{9999}
"""


def pairs(table):
    return [tuple(line.strip().split(" | ")) for line in table.strip().splitlines()]


def prompt_for(question):
    return f"{question}\n\n{verify_math.INSTRUCTION}"


def shared_rows(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("reference", "final"), pairs(EQUAL))
def test_equal_answers_score_1(reference, final):
    verify_math.check_answer(reference)
    assert verify_math.score(f"So we get $\\boxed{{{final}}}$.", reference) == 1
    assert verify_math.score(f"Some working.\nAnswer: {final}", reference) == 1


@pytest.mark.parametrize(("reference", "final"), pairs(DIFFERENT))
def test_different_answers_score_0(reference, final):
    assert verify_math.score(f"So we get $\\boxed{{{final}}}$.", reference) == 0
    assert verify_math.score(f"Some working.\nAnswer: {final}", reference) == 0


@pytest.mark.parametrize(
    "response",
    [
        "#### 56",
        "7 * 8 = 56 #### 56\n",
        "ANSWER: 56.",
        "**Answer: 56**",
        "### Final Answer\n\n56",
        "Answer:\n$$\n56\n$$",
        "The answer is: \\(56\\)",
        "Final Answer: The final answer is $56$. I hope it is correct.",
        "Answer: 56\nThat took 3 steps.",
        "Answer: $\\boxed{56}$, from 7 rows of 8.",
        "#### Answer: 56",
        "more than not\n#### 56",
        "Answer: 56\n" * 400,
        r"\fbox{56}",
        r"$\boxed 56$",
        r"\boxed{\boxed{56}}",
        "\\boxed{56}\n\n#### Check\nIndeed 56 / 8 = 7.",
        "\\boxed{56}\nLet us check the answer: 56 / 8 = 7.",
        "\\boxed{56}\n\nAnswer: 56",
        r"One side is \boxed{7}, so the area is \boxed{56}.",
        r"\boxed{54}. Wait, 7 * 8 is \boxed{56}.",
        "Answer: 54\nThat was a mistake.\nAnswer: 56",
        r"<think>\boxed{54} or \boxed{55</think>\boxed{56}",
        r"The template opened the block. \boxed{54}</think>#### 56",
        "\\boxed{56}" + " And so on." * 500,
        "**Answer:** The number of ways to roll a 2 or 3 is:\n$$\\boxed{56}$$",
        "### Answer\nSo $n$ equals\n\\[\\boxed{56}\\]",
        "**Answer**\nAfter 3 days, the tank holds\n\\[\\boxed{56}\\]",
        "Answer: 7 \\times 8 = 56\n\\boxed{56}",
        "Answer: She has 7 * 8 = 56 tiles.\n\\boxed{56}",
        "\\boxed{56}\nAnswer: The sum of the two roots is $56$.",
        "\\boxed{56}\nAnswer: He needs 56 tiles for the 4 rooms.",
        r"That is $7 \cdot 8$, or $\boxed{56}$.",
        r"That is $(3 + 4) \times 8$, or $\boxed{56}$.",
        r"That is 7 times 8, or \boxed{56}.",
        r"That is $50\%$ of $112$, or \boxed{56}.",
        r"That is \boxed{56}, or 50 + 6.",
        "### Final Answer\nThe number of students who play chess or tennis is\n\n$$\\boxed{56}$$",
        "### Final Answer\nThe number of words that can be formed is\n\\boxed{56}",
        "### Final Answer\nThe number of cats and dogs is:\n\\boxed{56}",
        "### Final Answer\nThe number of tiles that are not red is\n\\boxed{56}",
        "### Final Answer\nThe number of rolls with at least 2 sixes or 3 ones is\n\\boxed{56}",
        "### Final Answer\nTherefore,\n\\boxed{56}",
        "### Final Answer\n**Total cost**\n\\boxed{56}",
        "### Final Answer\n---\n\\boxed{56}",
        "### Final Answer\n\\begin{align*}\n\\boxed{56}\n\\end{align*}",
        "**Final Answer:** ✅\n\\boxed{56}",
        "**Answer:** After 3 days, 56 apples remain in the 2 baskets.\n\n\\boxed{56}",
        "\\boxed{56}\n\n**Answer:** After 3 days, 56 apples remain in the 2 baskets.",
        "\\boxed{56}\n\n**Answer:** There are 56 students who play chess or tennis.",
        "\\boxed{56}\n\n**Answer:** The 3 friends finish in 56 days.",
        "**Answer:** On day 3, 56 apples remain in 2 baskets.\n\\boxed{56}",
        "**Answer:** There are **56** ways to roll a 2 or 3.\n\\boxed{56}",
        "**Answer:** Of the 90 students, 56 play chess or tennis in year 2.\n\\boxed{56}",
        "**Answer:** She reads 20 pages a day, so she finishes in 56 days.\n\\boxed{56}",
        "**Answer:** He pays $56 for 7 books.\n\\boxed{56}",
        "**Answer:** 56 students have no pets in class 4.\n\\boxed{56}",
        "#### ✅ Conclusion\n\n$$\\boxed{56}$$",
        "#### 🎯 **Step 4**\n\\boxed{56}",
        "#### 3️⃣ Result\n\\boxed{56}",
        "#### (b) Part 2\n\\boxed{56}",
        "#### 2.1. Result\n\\boxed{56}",
        "#### 3 Conclusion\n\\boxed{56}",
        "### Final Answer\nThe sum of the first 7 terms\n\\boxed{56}",
        "**Answer:** He has 7 x 8 = 56 tiles.\n\\boxed{56}",
        "#### 结论\n\\boxed{56}",
        "\\boxed{56}\n#### ✔️ Check\nIndeed 56 / 8 = 7.",
        "\\boxed{7 \\cdot 8}\n\n**Final Answer**\n\\boxed{56}",
        r"\boxed{\sqrt{3136}} or \boxed{56}",
        r"\boxed{56 \text{ cm}}, \boxed{56}",
        "<answer>\n56\n</answer>",
        r"<answer>It is \boxed{56}.</answer>",
        "#### About 56",
        "\\boxed{56}\n#### Step 3",
        r"I will use \boxed{}. Answer: 56",
        r"\boxed{56}, in the form $\boxed{...}$ as asked.",
    ],
    ids=lambda response: response[:40],
)
def test_the_final_answer_is_found(response):
    assert verify_math.score(response, "56") == 1
    assert verify_math.extract(response) == "56"


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{54} or \boxed{56}",
        r"\boxed{56} or \boxed{54}",
        r"$\boxed{54}$, $\boxed{55}$, $\boxed{56}$",
        "\\[\\boxed{54}\\]\n\\[\\boxed{56}\\]",
        r"It is \boxed{54}. It could also be \boxed{56}.",
        r"It is 54 or $\boxed{56}$.",
        r"It is $\boxed{56}$, or maybe 54.",
        "Answer: 54\nAnswer: 56",
        "Answer: 56. Or perhaps 54.",
        "\\boxed{56}\nAnswer: 54",
        "#### 54\n#### 56",
        "Answer: It is 54, or possibly:\n\\boxed{56}",
        "Answer: It is 54 apples\n\\boxed{56}",
        "Answer: 6 \\cdot 9 = 54\n\\boxed{56}",
        "\\boxed{56}\nAnswer: He needs 54 tiles for 56 rooms.",
        "\\boxed{56}\nAnswer: The sum is at least 56.",
        "\\boxed{56}\nAnswer: It is 54 or it is 56.",
        r"That is $6 \cdot 9$, or \boxed{56}.",
        r"That is a total of 54, or \boxed{56}.",
        r"That is half of 108, or maybe \boxed{56}.",
        "<answer>56\n54</answer>",
        "Answer: The result cannot be\n\\[\\boxed{56}\\]",
        "\\boxed{56}\nAnswer: It cannot be 56.",
        "\\boxed{56}\nAnswer: He needs 50 to 56 tiles.",
        "Answer: After 3 days, 54 apples remain in the baskets.\n\\boxed{56}",
        "\\boxed{56}\nAnswer: After 56 days, 54 apples remain.",
        "\\boxed{56}\nAnswer: It is 54 because 56 is too big.",
        "Answer: It is 54 because 56 is too big.\n\\boxed{56}",
        "Answer: She finishes in 54 days.\n\\boxed{56}",
        "Answer: There are 54 or 56 apples.\n\\boxed{56}",
        "Answer: There are 56 apples, or 54 apples.\n\\boxed{56}",
        "Answer: There are 56 or more apples.\n\\boxed{56}",
        "Answer: There are 56 million apples.\n\\boxed{56}",
        "Answer: There are 54, 55, 56 apples.\n\\boxed{56}",
        "Answer: It lies between 50 and 56.\n\\boxed{56}",
        "Answer: It could be 54, but it could be 56.\n\\boxed{56}",
        "Answer: There are not 56 apples.\n\\boxed{56}",
        "Answer: It is 54 and\n\\boxed{56}",
        "Answer: It is 54 or it is\n\\boxed{56}",
        "Answer: fifty-four\n\\boxed{56}",
        "Answer: none\n\\boxed{56}",
        "Answer: x + y\n\\boxed{56}",
        "#### 54 eggs\n\\boxed{56}",
        "#### ✅ 54\n\\boxed{56}",
        r"\boxed{56 \text{ m}} or \boxed{56 \text{ cm}}",
        r"\boxed{0.56} or \boxed{56\%}",
        r"\boxed{54} 或 \boxed{56}",
        r"\boxed{54} oder \boxed{56}",
    ],
)
def test_hedges_score_0(response):
    assert verify_math.score(response, "56") == 0


@pytest.mark.parametrize(
    "response",
    [
        "",
        "56",
        "That gives 56 so far, and then",
        r"\boxed{56",
        r"\boxed{56}. On second thoughts it is \boxed{\frac{1}{",
        r"\boxed{}",
        r"<think>It is \boxed{56}, but let me check",
        r"<think>\boxed{56}</think>I am not sure.",
        r"It is not $\boxed{56}$.",
        "56\nAnswer:",
        "#### Step 56\nFirst we",
        "#### Example 56: the even ones",
        "#### 56. Summary",
        "<answer>56",
        r"\boxed{56}. No, that is wrong. It is \boxed{}",
    ],
)
def test_unmarked_and_unfinished_responses_have_no_answer(response):
    assert verify_math.score(response, "56") == 0
    assert verify_math.extract(response) is None


def test_several_boxes_can_give_a_list():
    assert verify_math.score(r"The roots are $x = \boxed{2}$ and $x = \boxed{-5}$.", "-5, 2") == 1
    assert verify_math.score(r"They are \boxed{2}, \boxed{9} and \boxed{9}.", "9, 2, 9") == 1
    assert verify_math.score("\\boxed{5}\n\n**Final Answer**\n\\boxed{5}", "5, 5") == 0
    assert verify_math.score(r"\boxed{5} or \boxed{5}", "5, 5") == 0


def test_every_spelling_of_an_answer_must_be_right():
    assert verify_math.score(r"\boxed{25\%}, \boxed{25}", "25", "What percentage is left?") == 1
    assert verify_math.score(r"\boxed{25} or \boxed{25\%}", "0.25") == 0
    assert verify_math.score(r"\boxed{5 \text{ cm}}, \boxed{5}", r"5 \text{ m}") == 0
    assert verify_math.score(r"\boxed{17 \cdot 23} = \boxed{391}", "391", r"Compute $17 \cdot 23$.") == 1
    assert verify_math.score(r"\boxed{17 \cdot 23} = \boxed{340 + 51}", "391", r"Compute $17 \cdot 23$.") == 0


@pytest.mark.parametrize(
    ("name", "label"),
    [("math_pairs.jsonl", "correct"), ("units.jsonl", "expected"), ("math_marks.jsonl", "expected")],
)
def test_model_labelled_faults(name, label):
    rows = map(json.loads, (ROOT / "tests/fixtures/faults" / name).read_text().splitlines())
    assert [r for r in rows if verify_math.score(r["response"], r["answer"], r.get("prompt")) != r[label]] == []


# Each line is `question | reference | final answer | score`.
UNIT_OR_VARIABLE = r"""
    A rod has mass $m$. And three? | 3 m | 3 | 0
    A rod has mass $m$. And three? | 3 m | 3\text{ m} | 0
    A rod has mass $m$. And three? | 3 m | m + 2m | 1
    A rod has mass \(m\). How long is it? | 3 \mathrm{~m} | 3 | 1
    A rod has mass $m$. How fast is it? | 3 m/s | 3 | 1
    A rod is $1$m long. And three? | 3 m | 3 | 1
    Answer in terms of g and h. | \frac{5}{2} h | 2.5 | 0
    A disc spins at $\Omega$. And the other? | 2 \Omega | 2 | 0
    Two resistors have $1 \Omega$ each. And both? | 2 \Omega | 2 | 1
"""


@pytest.mark.parametrize(("question", "reference", "final", "expected"), pairs(UNIT_OR_VARIABLE))
def test_a_variable_of_the_question_is_no_unit(question, reference, final, expected):
    assert verify_math.score(f"\\boxed{{{final}}}", reference, prompt_for(question)) == int(expected)


# Each line is `question | reference | final answer | score`.
WITH_QUESTION = r"""
    What is 17 * 23? | 391 | 23 \times 17 | 0
    Compute $17 \cdot 23$. | 391 | (17)(23) + 0 | 0
    Compute $17 \cdot 23$. | 391 | 17 \cdot 23 = 391 | 1
    Fill in: \(\frac12 + \frac13 = ?\) | \frac56 | 1/3 + 1/2 | 0
    Compute $\dfrac{144}{12}$. | 12 | 144/12 | 0
    Expand $(x+1)^2$. | x^2+2x+1 | (1+x)^2 | 0
    Expand $(x+1)^2$. | x^2+2x+1 | 1 + 2x + x^2 | 1
    Solve 2x = 6 for x. | x = 3 | 2x = 6 | 0
    Rationalize $\frac{1}{\sqrt2}$. | \frac{\sqrt2}{2} | \frac12\sqrt2 | 1
    Convert 0.75 to a fraction. | \frac34 | 0.75 | 0
    What is $\frac92$ as a decimal? | 4.5 | 9/2 | 0
    Find the prime factorization of 391. | 17 \cdot 23 | 391 | 0
    Simplify $\sqrt{53}$. | \sqrt{53} | \sqrt{53} | 1
    Which is larger, 3/4 or 2/3? | 0.75 | \frac34 | 1
    Which is larger, $2^{10}$ or $10^3$? | 1024 | 2^{10} | 1
    Heads has probability 0.5. And tails? | \frac12 | 0.5 | 1
    He can write 5 pages a day. How many on Monday? | 5.0 pages | 5 | 1
    A square has $AB = \sqrt2$. Find $CD$. | \sqrt2 | CD = \sqrt2 | 1
    How many dozen eggs are 84 eggs? | 7 | 7 dozen | 1
    Compute $17 \cdot 23$. | 391 | 17 \cdot 20 + 51 | 0
    Compute $17 \cdot 23$. | 391 | 20^2 - 9 | 0
    Compute $17 \cdot 23$. | 391 | \frac{782}{2} | 0
    Compute $17 \cdot 23$. | 391 | x = 340 + 51 | 0
    Compute $17 \cdot 23$. | 391 | (B) 340 + 51 | 0
    Compute $17 \cdot 23$. | 391 | 340 + 51 = 391 | 1
    Compute $17 \cdot 23$. | 391 | 391.0 | 1
    What is 17 × 23, which is odd? | 391 | 400 - 9 | 0
    What is 17 times 23? | 391 | 340 + 51 | 0
    Compute 17 x 23, which is odd. | 391 | 17 \cdot 23 | 0
    Simplify $\sqrt{72}$. | 6\sqrt2 | \sqrt8 + \sqrt{32} | 0
    Compute $(2+i)(3-i)$. | 7 + i | 7 + 3i - 2i | 0
    Evaluate $\binom{10}{3}$. | 120 | 5! | 0
    Evaluate $\sqrt{144}$. | 12 | 2\sqrt{36} | 0
    Evaluate $\frac12 + \frac13$. | \frac56 | \frac{3 + 2}{6} | 0
    Evaluate $\frac12 + \frac23$. | \frac76 | 1\frac16 | 1
    Evaluate $2^{-3}$. | \frac18 | 0.125 | 1
    Reduce $\frac{12}{18}$. | \frac23 | \frac69 | 0
    How many subsets has a set of 10 elements? | 1024 | 2^{10} | 1
    How many apples are left? | 25 | 25\% | 0
    How many apples are left? | 25 | 25 percent | 0
    20% of 125 apples are red. How many are red? | 25 | 25\% | 0
    What is the probability of two heads? | 0.25 | 0.25\% | 0
    What is the probability of two heads? | 0.25 | 25\% | 1
    What is the probability of two heads? | 25\% | 25 | 0
    What is the probability of two heads? | 25\% | \frac14 | 1
    It rains on 50% of days. What is the probability of two wet days? | 0.25 | 0.25\% | 0
    It rains on 50% of days. What is the probability of two wet days? | 25 | 25\% | 1
    Find both roots. | 2, 3 | 2\%, 3\% | 0
    What percentage is left? | 25 | 25\% | 1
    By how many percent did it rise? | 25\% | 25 | 1
    A price rises by 20\%, then by 10\%. Find the whole rise. | 32 | 32\% | 1
    Find the area. (A) 9 (B) 14 (C) 18 | 14 | (B) 14 | 1
    Find the area. (A) 9 (B) 14 (C) 18 | 14 | (C) 14 | 0
    Find the area. A. 9 B. 14 C. 18 | B | (B) 18 | 0
    Find the area. $\textbf{(A)}\ 9 \qquad\textbf{(B)}\ 14$ | 14 | \textbf{(A)}\ 14 | 0
"""


@pytest.mark.parametrize(("question", "reference", "final", "expected"), pairs(WITH_QUESTION))
def test_an_answer_is_judged_by_its_question(question, reference, final, expected):
    response = f"\\boxed{{{final}}}"
    assert verify_math.score(response, reference, prompt=prompt_for(question)) == int(expected)
    assert verify_mixed.score(response, reference, prompt=question) == int(expected)
    assert int(expected) or verify_math.score(response, reference) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<think>It is 7.", 0),
        ("<think>It is 7.</think>No idea.", 0),
        ("<think>5.</think>7.<think>", 0),
        ("</think>7.", 1),
    ],
)
def test_last_number_reads_only_what_follows_the_thinking(response, expected):
    assert last_number.score(response, "7") == expected


def test_last_number_takes_a_percentage_only_if_the_question_speaks_of_one():
    assert last_number.score("It is 25%.", "25", "How many apples are left?") == 0
    assert last_number.score("It is 25%.", "25", "What percentage is left?") == 1
    assert last_number.score("So 50% of them is 25.", "25", "How many apples are left?") == 1


def test_a_long_loop_is_read_in_linear_time():
    """At this size, a scan to the end from each repeat would take an hour, so the pool's time limit would end it."""
    loops = ["\\boxed{1\n\n", "\\boxed{", "<answer>"]
    with Pool("math", workers=1, timeout=30) as pool:
        results = pool.score([loop * 100_000 + "\n\nOnce more.\n\\boxed{56}" for loop in loops], ["56"] * 3)
    assert [(result.score, result.status) for result in results] == [(1, "ok")] * 3


def test_equal_numbers_vote_together():
    spellings = ["1500.5", "1,500.50", r"\frac{3001}{2}", r"1500\tfrac12", "x = 1500.5", "1500.5 apples"]
    assert {verify_math.extract(f"Answer: {spelling}") for spelling in spellings} == {"3001/2"}


def test_an_extracted_answer_is_a_reference_that_equal_answers_match():
    groups = [
        [r"\pi r^2", r"r^2 \pi"],
        [r"2\sqrt2", r"The side is \sqrt{8}"],
        [r"5 \text{ m}", "5 meters"],
        [r"5 \text{ m/s}", "5 m s^{-1}"],
        [r"25\%", "0.25"],
        ["1 or 3", "3, 1"],
        [r"x \le 1", r"(-\infty, 1]"],
        [r"\text{no solution}", r"\emptyset"],
        [r"\begin{pmatrix} a \\ b \end{pmatrix}", "(a, b)"],
        ["B", r"\textbf{(B)}\ 14", "Option B"],
    ]
    responses = [(index, f"\\boxed{{{final}}}") for index, group in enumerate(groups) for final in group]
    for (group, response), (other_group, other) in itertools.product(responses, repeat=2):
        verify_math.check_answer(verify_math.extract(other))
        assert verify_math.score(response, verify_math.extract(other)) == (group == other_group), (response, other)


@pytest.mark.parametrize(
    "final", ["9" * 100_000, "{" * 2000 + "1" + "}" * 2000, "1e999999999", "1," * 400, r"\pm" * 99]
)
def test_degenerate_answers_are_wrong_and_raise_nothing(final):
    assert verify_math.score(f"\\boxed{{{final}}}", "42") == 0
    verify_math.extract(f"\\boxed{{{final}}}")


@pytest.mark.parametrize("reference", ["", " $ $", r"\frac{1}{", "We add the two numbers. " * 5, {"inputs": []}, None])
def test_unreadable_references_are_reported(reference):
    with pytest.raises(ValueError):
        verify_math.check_answer(reference)


LATEX = r"""
    -\frac{1}{6} | \frac12 | \tfrac{1}{2} | 7 \text{ days} | \text{east} | \textbf{(B)} | 2\times 3 | \theta | 2\tan x
    \tan x | \tan(x) | \tau | 2\rho | x \neq 2 | x\ne 2 | h\nu | \beta | \binom{n}{2} | 2\alpha | \vec{a} | \varphi
    \left(1, 2\right) | \triangle ABC | \boxed{5} | \begin{pmatrix} 1 \\ 2 \end{pmatrix} | \varnothing
"""


@pytest.mark.parametrize("reward", [verify_math, dapo_strings])
@pytest.mark.parametrize("reference", re.split(r" \| |\n +", LATEX.strip()))
def test_references_with_damaged_escapes_are_reported(reward, reference):
    unescaped = re.sub(r"\\[abfnrtv]", lambda escape: escape[0].encode().decode("unicode_escape"), reference)
    for damaged in (unescaped, unescaped.strip()):
        with pytest.raises(ValueError, match="control character"):
            reward.check_answer(damaged)
    if reference != r"\boxed{5}":  # Its content is intact.
        with pytest.raises(ValueError, match="doubled"):
            reward.check_answer(reference.replace("\\", "\\\\"))


@pytest.mark.parametrize(
    "reference",
    [
        r"\begin{pmatrix}ab\\cd\end{pmatrix}",
        r"\begin{pmatrix}1\\\frac12\\[2pt]\pi\end{pmatrix}",
        "\\begin{pmatrix}\n\ta & b \\\\\n\te & u\n\\end{pmatrix}",
        "\\begin{pmatrix}\nd & 1 \\\\\ne & 2\n\\end{pmatrix}",
        "d = 1,\ne = 2",
        "1,\t2,\r\n3",
        "7\tdays",
        "5\neggs",
        "an ellipse",
        "an + b",
        "eight",
        "right triangle",
        "We halve it.\nnot much is left.\n#### 5",
    ],
)
def test_row_breaks_line_breaks_and_tabs_are_no_damage(reference):
    verify_math.check_answer(reference)


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT / "scripts", capture_output=True, text=True)


def test_plain_numbers_never_reach_sympy():
    run = run_python(r"""
import sys, verify_math
for final in ["1,200", "$18.50", "3/4", "12 eggs", "25%", "x = 4", "(1, 2)", "I do not know", "4 or 5", "None"]:
    verify_math.check_answer("1,250")
    assert verify_math.score("Answer: " + final, "1,250") == 0
    assert "sympy" not in sys.modules, final
""")
    assert run.returncode == 0, run.stderr


def test_no_text_reaches_sympys_python_parser(monkeypatch, tmp_path):
    import sympy
    from sympy.parsing import sympy_parser

    from plain_rlvr.verifiers import math_symbolic

    sympy.simplify(sympy.Symbol("x") + 1)  # Its first call imports a module that evaluates names of its own.
    math_symbolic._parse.cache_clear()
    evaluated = []
    original = sympy_parser.eval_expr
    monkeypatch.setattr(sympy_parser, "eval_expr", lambda code, *rest: evaluated.append(code) or original(code, *rest))
    program = f"open('{tmp_path / 'ran'}', 'w')"
    for final in [
        program,
        f"\\text{{{program}}} + x",
        "x_{exit(1)} + 1",
        "f(exit(1))",
        "123.5x + 7654321",
        "1,234 + x",
    ]:
        for reference in ["x + 1", "y = x + 1", r"[0, 1] \cup [2, 3]"]:
            assert verify_math.score(f"\\boxed{{{final}}}", reference) == 0
    assert evaluated == []
    assert not list(tmp_path.iterdir())


def misjudged(rows):
    return [row for row in rows if verify_math.score(row["response"], row["answer"]) != row["correct"]]


def test_model_labelled_cases():
    rows = [json.loads(line) for line in (ROOT / "tests/fixtures/model_labelled_math.jsonl").read_text().splitlines()]
    assert len(rows) == 120 and misjudged(rows) == []


def test_cases_from_public_data():
    rows = [row for row in shared_rows("cases/math_cases.jsonl") if row["source"] != "model-labelled"]
    assert len(rows) == 262 and misjudged(rows) == []


@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8k_solutions_match_their_answers(split):
    for row in shared_rows(f"data/gsm8k_{split}.jsonl"):
        number = int(row["answer"].rpartition("####")[2].replace(",", ""))
        assert verify_math.score(row["answer"], f"{number}.0", prompt_for(row["question"])) == 1, row


def test_math500_solutions_match_their_answers():
    rows = shared_rows("data/math500.jsonl")
    assert [
        row for row in rows if not verify_math.score(row["solution"], row["answer"], prompt_for(row["problem"]))
    ] == []


def test_restating_a_math500_problem_earns_nothing():
    echoed, boxed = [], []
    for row in shared_rows("data/math500.jsonl"):
        question, answer = row["problem"], row["answer"]
        formulas = re.findall(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]", question, re.DOTALL)
        if verify_math.score(f"Answer: {question}", answer, prompt_for(question)):
            echoed.append(answer)
        is_short = formulas and len(question) < 80  # Parsing every formula takes ten seconds.
        if is_short and verify_math.score(f"\\boxed{{{''.join(formulas[-1])}}}", answer, prompt_for(question)):
            boxed.append(answer)
    assert echoed == []
    assert boxed == [r"\sqrt{53}"]  # It is in its simplest form already.


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Answer: B or C\n\\boxed{B}", "B"),
        ("Answer: C or B\n\\boxed{B}", "B"),
        ("\\boxed{B}\nAnswer: B or C", "B"),
        ("\\boxed{56}\nAnswer: The price rises by 56 or by 54.", "56"),
        ("\\boxed{56}\nAnswer: The price rises by 54 or by 56.", "56"),
        *[(f"\\boxed{{56}}\nFinal answer: {x}", "56") for x in ("negative 56", "half of 56", "anything but 56")],
        ("\\boxed{56}\nFinal answer: 56 or none", "56"),
        ("Answer: 54 if tax is included, otherwise 56.\n\\boxed{56}", "56"),
        ("Answer: 12 vs 34 vs 56\n\\boxed{56}", "56"),
        ("Answer: infinitely many\n\\boxed{56}", "56"),
        ("#### 54 Apples\n\\boxed{56}", "56"),
    ],
)
def test_a_line_that_offers_another_answer_beside_a_right_box_is_a_hedge(response, answer):
    assert verify_math.score(response, answer) == 0


@pytest.mark.parametrize(
    ("response", "answer", "prompt", "score"),
    [
        ("**Answer:** The sum of the first 10 terms is shown below.\n\\boxed{18}", "18", None, 1),
        (r"\boxed{20^\circ\text{C}}", r"20 \text{ Celsius}", None, 1),
        (r"\boxed{70\%}", "70", "Of 10 pupils, 7 pass. What is the overall pass rate?", 1),
        (r"\boxed{25\%}", "25", "Two coins are thrown. How likely is it that both show heads?", 1),
        (r"\boxed{25\%}", "25", "In percent, how many of the 8 cats are the 2 black ones?", 1),
        (r"\boxed{25\%}", "25", "Wie viel Prozent sind 2 von 8?", 1),
        (r"\boxed{0.25\%}", "0.25", "Two coins are thrown. How likely is it that both show heads?", 0),
        (r"\boxed{25\%}", "25", "She picks apples at a rate of 5 an hour. How many does she pick in 5 hours?", 0),
    ],
)
def test_ordinary_wordings_of_summaries_units_and_shares(response, answer, prompt, score):
    assert verify_math.score(response, answer, prompt) == score
