"""Model-written and model-labelled answers."""


def _pairs(table):
    return [tuple(line.split("  |  ")) for line in table.strip().splitlines()]


SAME = _pairs(r"""
0.5  |  \frac{1}{2}
.5  |  \dfrac12
2/4  |  \tfrac{1}{2}
-\frac{3}{4}  |  \frac{-3}{4}
5.00  |  5
007  |  7
+5  |  5
1,000  |  1000
1,\!000,\!000  |  10^6
10{,}080  |  10080
1\,000  |  1000
1 000 000  |  1000000
\$1,234.50  |  1234.5
2^3  |  8
2^10  |  1024
2**3  |  8
1.5e3  |  1500
3 \times 10^{-4}  |  0.0003
2.5 \text{ million}  |  2500000
5!  |  120
\binom{5}{2}  |  10
{5 \choose 2}  |  10
2^{2005} \cdot 2  |  2^{2006}
1\frac{1}{2}  |  1.5
-2 \frac14  |  -\frac{9}{4}
1 1/2  |  \frac32
0.\overline{3}  |  \frac13
1.2\overline{34}  |  \frac{611}{495}
\sqrt{8}  |  2\sqrt2
\frac{1}{\sqrt{2}}  |  \frac{\sqrt2}{2}
sqrt(3)/2  |  \frac{\sqrt{3}}{2}
\sqrt[3]{-8}  |  -2
\sqrt{3+2\sqrt2}  |  1+\sqrt2
\sqrt2x  |  x\sqrt{2}
\sqrt{4}  |  2
pi/4  |  \frac{\pi}{4}
\frac{1}{2}\pi  |  \frac\pi2
e^{i\pi}  |  -1
\log_2 8  |  3
2\ln 2  |  \ln 4
\sin(\pi)  |  0
\sin^2 x + \cos^2 x  |  1
2\sin x\cos x  |  \sin 2x
\cos 60^\circ  |  0.5
\lfloor 7/2 \rfloor  |  3
|-3|  |  3
(1+i)^2  |  2i
3 - 4\mathrm{i}  |  -4i+3
(x+1)^2  |  x^2+2x+1
x(x+1)  |  x^2+x
abc  |  cba
a_1 + a_2  |  a_{2}+a_{1}
\frac{x^2-1}{x-1}  |  x+1
50\%  |  50
50\%  |  \frac12
12.5 \text{ percent}  |  12.5\%
90^\circ  |  90
90 \text{ degrees}  |  90^{\circ}
90^\circ  |  \frac{\pi}{2}
5 \text{ cm}  |  5
5\text{ cm}^2  |  5 \mbox{ square centimeters}
5\,\mathrm{m/s}  |  5
12 apples  |  12
16\pi \text{ square units}  |  16\pi
\frac{1}{2} \text{ cup}  |  0.5
4:30 \text{ p.m.}  |  \text{4:30 PM}
3:4  |  \frac34
5^{\text{th}}  |  5
101_2  |  101_{2}
101  |  101_2
1A_{16}  |  1A
\text{five}  |  5
\textbf{42}  |  42
\mathbf{42}.  |  42
\text{Evelyn}  |  evelyn
\text{(C)}  |  C
\textbf{(B)}  |  \text{B}
\text{Yes}  |  yes
\text{an ellipse}  |  \text{ellipse}
x = 5  |  5
5 = x  |  x = 5
f(x) = 2x+1  |  1+2x
a + b = 7  |  7
\angle ABC = 30^\circ  |  30
x = \frac{6}{4} = 1.5  |  \frac32
\sqrt{2} \approx 1.414  |  \sqrt2
y = 2x + 1  |  2x - y + 1 = 0
y = -3/4x + 2  |  3x + 4y = 8
2x+4y-6z=8  |  -x-2y+3z+4=0
2, 1  |  1, 2
x = 1 \text{ or } x = 2  |  2,1
1, 2, \text{ and } 3  |  3,2,1
x_1 = 1, x_2 = 2  |  1, 2
\{2, 1\}  |  \{1,2\}
\{1, 2\}  |  2, 1
\{5\}  |  5
100,200  |  200, 100
\pm 3  |  3, -3
x = 1 \pm \sqrt{2}  |  1-\sqrt2, 1+\sqrt2
\frac{-1 \pm \sqrt5}{2}  |  \frac{\sqrt5-1}{2}, -\frac{1+\sqrt5}{2}
\{\pm 1, 0\}  |  -1,0,1
\left( 1, \frac12 \right)  |  (1,0.5)
(x, y) = (1, 2)  |  (1,2)
y = 2, x = 1  |  (1,2)
(3,4), (1,2)  |  (1,2),(3,4)
\langle 1, 2, 3 \rangle  |  (1,2,3)
x \in [1, 2)  |  [1,2)
1 \le x < 2  |  [1,2)
x > 2  |  (2, \infty)
2 < x  |  x > 2
(2,+\infty)  |  (2,\infty)
x < 1 \text{ or } x \geq 2  |  (-\infty,1) \cup [2,\infty)
(3,4) \cup (1,2)  |  (1,2)\cup(3,4)
\{x \mid x \geq 0\}  |  [0,\infty)
x \neq 1  |  (-\infty,1)\cup(1,\infty)
\mathbb{R}  |  (-\infty, \infty)
\text{no solution}  |  \emptyset
x + y < 1  |  2 > 2y + 2x
\begin{bmatrix} 1 & 0.5 \\ 0 & 1 \end{bmatrix}  |  \begin{pmatrix}1&1/2\\0&1\end{pmatrix}
\left(\begin{array}{c} 1 \\ 2 \\ \end{array}\right)  |  \begin{pmatrix}1\\2\end{pmatrix}
\frac12\begin{pmatrix}2\\4\end{pmatrix}  |  \begin{pmatrix}1\\2\end{pmatrix}
\begin{cases}x=1\\y=2\end{cases}  |  (1,2)
x \geq 1 \text{ and } x < 3  |  [1,3)
\mathbb{R}\setminus\{1\}  |  x \ne 1
0.333\ldots  |  \frac13
2e-1  |  -1+2e
(-8)^{1/3}  |  -2
42_{\text{seven}}  |  42_7
152a_{11}  |  152A_{11}
x \equiv 3 \pmod{5}  |  3
\textbf{(D) } 12  |  12
\color{red}{5}  |  5
10 \text{ cats}  |  10
(1, 2)  |  \begin{pmatrix}1\\2\end{pmatrix}
""")
SAME += [
    ("\u22125", "-5"),
    ("2\u221a3", r"2\sqrt3"),
    ("\u03c0/2", r"\frac{\pi}{2}"),
    ("x\u00b2 + 1", "x^2+1"),
    ("1\u00bd", "1.5"),
    ("45\u00b0", "45"),
    ("\u00b12", "2,-2"),
    ("(\u2212\u221e, 3]", r"x \le 3"),
]

DIFFERENT = _pairs(r"""
500  |  5
0.05  |  5
65535  |  65536
0.333  |  \frac13
3.14  |  \pi
10^{-20}  |  10^{-21}
e^{-200}  |  e^{-300}
e^{-300}  |  0
2^{2005}  |  2^{2005}+1
1,2  |  12
1 2  |  12
\frac{1}{23}  |  \frac{12}{3}
2^3  |  1
-5  |  5
5i  |  5
5x  |  5
2m  |  2
5\pi  |  5
5!!  |  120
\frac{1}{0}  |  \frac{2}{0}
\infty  |  -\infty
\infty  |  5
|x|  |  x
\sqrt{x^2}  |  x
x+1  |  y+1
x + y  |  2x
\sqrt{2x}  |  \sqrt2x
2\frac12  |  1
5 \text{ cm}  |  5 \text{ m}
5 \text{ million}  |  5
5 \text{ or more}  |  5
4:30 \text{ a.m.}  |  4:30 \text{ p.m.}
4:30  |  2:15
5\%  |  500
101_2  |  101_3
101_2  |  5
\text{east}  |  \text{seat}
\text{no}  |  \text{on}
\text{(A)}  |  \text{(B)}
\text{not even}  |  \text{even}
x = 5  |  y = 5
x > 5  |  5
2x + y = 5  |  5
x^2 = 4  |  4
y = 2x + 1  |  y = 2x - 1
x = 1, y = 2  |  x = 2, y = 1
1, 2  |  1, 2, 3
1, 1, 2  |  1, 2, 2
1 \text{ or } 2  |  1
\pm 3  |  3
(1,2)  |  (2,1)
(1,2)  |  \{1,2\}
[1,2)  |  [1,2]
(1,2)  |  [1,2]
x > 2  |  [2,\infty)
x + y < 1  |  x + y > 1
(1,2),(3,4)  |  (1,2)\cup(3,4)
\begin{pmatrix}1&2\\3&4\end{pmatrix}  |  \begin{pmatrix}1&3\\2&4\end{pmatrix}
\begin{pmatrix}1&2\\3&4\end{pmatrix}  |  (1,2,3,4)
2\pi r h  |  2\pi
\frac{1}{2} b h  |  \frac12
1A2_{16}  |  2A1_{16}
3 \pmod 5  |  3 \pmod 7
1\text{ hour }30\text{ minutes}  |  1
len([1,2,3])  |  3
""")

RESPONSES = [
    (r"So $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
    (r"\boxed{3}. No, I slipped: \boxed{4}", "4"),
    (r"\boxed{3}. Checking again gives \boxed{\frac{1}{", "3"),
    (r"\boxed{3}, in the form \boxed{}", "3"),
    (r"\boxed{3}. The final answer is: $\boxed{answer}$", "3"),
    (r"\boxed {3}", "3"),
    (r"\fbox{3}", "3"),
    (r"It is $\boxed 8$.", "8"),
    (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
    (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
    (r"<think>\boxed{3}</think>The final answer is 4.", "4"),
    (r"The final answer is $\frac{1}{2}$. I hope it is correct.", r"\frac{1}{2}"),
    ("The final answer is: 3.5", "3.5"),
    ("**Final Answer:** 1,000", "1,000"),
    ("The answer is **42**.", "42"),
    ("The answer is 12 apples.", "12 apples"),
    ("The answer is 7 because 3 + 4 = 7.", "7"),
    ("The answer is $5.", "5"),
    ("### Final Answer\n\\[\nx = 5\n\\]", "x = 5"),
    (r"Answer: \(2\) and \(3\)", "2 and 3"),
    ("Final answer: There are 15 ways.", "15"),
    ("The answer is Evelyn.", "Evelyn"),
    ("<answer>9</answer>", "9"),
    ("3 + 4 = 7\n#### 7", "7"),
    ("42", "42"),
    ("", None),
    (r"<think>\boxed{3}", None),
    (r"The final answer is $\boxed{\frac{1}{", None),
    (r"The final answer is: $\boxed{answer}$ where [answer] is just the final number.", None),
    (r"\boxed{\text{your answer here}}", None),
    ("The answer is not 5.", None),
    ("The answer is", None),
    ("The final answer is greater than 5.", None),
    ("First we add 3 and 4 to get 7, and then", None),
]
