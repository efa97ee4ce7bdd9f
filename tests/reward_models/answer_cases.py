"""Boxed answers with the verdict that they deserve, model-written and model-labelled.

A line has an answer, the gold answer and perhaps the question, with two spaces on each side of the bars between them.
"""


def _cases(table):
    rows = [line.split("  |  ") for line in table.splitlines() if line and not line.startswith("#")]
    return [(answer, gold, "".join(question).replace("\\n ", "\n")) for answer, gold, *question in rows]


EQUAL = _cases(r"""
# numbers in any dress
"32"  |  32  |  What is 48 - 16?
[32]  |  32
\textbf{(073)}  |  73
\mathbf{1 4 4}  |  144
\underline{\mathbf{\frac{1}{2}}}  |  0.5
48 - 16 = 32  |  32  |  What is 48 - 16?
32 = 48 - 16  |  32  |  What is 48 - 16?
6  |  6 (GB)
15  |  15th day
10^{-3}  |  0.001
2 \times 10^{-10}  |  2 × 10^(-10)
\frac{6}{8}  |  \frac{3}{4}  |  A bag has eight balls, and all but two are red. What is the chance of a red one?
\frac{1}{2}  |  0.5  |  One coin lands heads with probability 1/2 and another with 1. How likely are two heads in all?
\frac{307}{14}  |  21.93
1024  |  2^{10}
5  |  5 m  |  A rope of 20 m is cut in four. How long is each piece?
5 m  |  5
9.8 \text{ m/s}^2  |  9.8 \mathrm{~m} \cdot \mathrm{s}^{-2}
60 \text{ mph}  |  60 \text{ miles per hour}
20^\circ C  |  20 \text{ degrees}
12 \text{ square cm}  |  12 \text{ cm}^2
m + n = 37  |  37
\angle ABC = 40^\circ  |  40
\text{Area} = 12  |  A = 12
\log_2 8 = 3  |  \log_{2}(8)=3
3  |  \log_2 8 = 3  |  Evaluate $\log_2 8$.
16.67  |  \frac{50}{3} \approx 16.67
\frac{50}{3} \approx 16.7  |  \frac{50}{3} \approx 16.67
\frac{40}{3}  |  \frac{40}{3} \approx 13.33 minutes
\sqrt{18}  |  3\sqrt{2} \approx 4.24
9.8\,\mathrm{m\,s^{-2}}  |  9.8
20 \text{ N}  |  20  |  Find the normal force $N$, in newtons.
\$2.5 \text{ million}  |  2.5  |  What is the revenue, in millions?
0.5\%  |  0.5  |  What percent of 200 is 1?
2 \text{ hours and } 15 \text{ minutes}  |  2 hours 15 minutes
|z| = \sqrt{5}  |  \sqrt{5}  |  Find the modulus.
# formulas
\frac{n^2+n}{2}  |  \frac{n(n+1)}{2}  |  We multiply two of n primes. How many products are there?
f(x) = 2x  |  f(x) = 2 x, x \in \mathbb{R}
\frac{\pi}{2} + \pi n, n \in \mathbb{Z}  |  \frac{\pi}{2} + k\pi
\frac{1}{300!}  |  \frac{1}{300 \cdot 299!}
\frac{1 + 3^{899}}{5 \cdot 3^{900}}  |  \frac{3^{899}+1}{5 \cdot 3^{900}}
2^{2^{2024}} + 1  |  1 + 2^{2^{2024}}
I = 5t  |  I=5 t
e^{-2t}(4\cos 3t + 20\sin 3t)  |  I=4 e^{-2 t}(\cos 3 t+5 \sin 3 t)
\ln(2t)  |  \ln 2 t
x**2 + 1  |  x^2+1
sqrt(2)/2  |  \frac{\sqrt{2}}{2}
sin(2x)  |  2\sin x\cos x
\tan^{-1}(x) + c  |  \arctan x + C
C_1 e^{-x} + C_2 e^{x}  |  y = c_{1} e^{x}+c_{2} e^{-x}
\ln|x+1| + C  |  \ln \left|1+x\right|+C
\lceil n/2 \rceil  |  \left\lfloor\frac{n+1}{2}\right\rfloor
\frac{n(n-1)}{2}  |  \binom{n}{2}
(-1)^{n-1} n  |  n(-1)^{n+1}
2\sqrt{3} \text{ cm}  |  2\sqrt{3}
12\pi  |  12\pi \text{ square units}
1 - 5i  |  1-5\mathrm{i}
-2  |  \sqrt[3]{-8}
3n  |  3 \mathrm{n}  |  Simplify $5n - 2n$.
\frac{gb}{f}  |  x=\frac{\mathrm{gb}}{f}
\int_0^1 x\,dx = \frac{1}{2}  |  \frac{1}{2}
\infty  |  +\infty
\text{no solutions}  |  \emptyset
\text{convergent}  |  converges
# rewritten as asked
-4 + x^2  |  x^2-4  |  Expand $(x+2)(x-2)$.
(x+2)(x-2) = x^2 - 4  |  x^2-4  |  Expand $(x+2)(x-2)$.
(2+x)(x-2)  |  (x-2)(x+2)  |  Factor $x^2-4$.
-(2-x)(x+2)  |  (x-2)(x+2)  |  Factor $x^2-4$.
\frac{1}{\sqrt{2}}  |  \frac{\sqrt{2}}{2}  |  Evaluate $\sin\frac{\pi}{4}$.
\frac{5x+9}{24}  |  \frac{5}{24}x + \frac{3}{8}  |  Find the mean of the three lengths.
1.5x  |  \frac{3x}{2}  |  Simplify $x + \frac{x}{2}$.
(x+1)^2  |  x^2+2x+1  |  Simplify $x(x+3) - x + 1$.
x^{3/2}  |  \sqrt{x^3}  |  Simplify $x\sqrt{x}$.
2^3 \cdot 5 \cdot 3^2  |  2^3 \cdot 3^2 \cdot 5  |  Find the prime factorization of 360.
# equations
2x - y + 3 = 0  |  y = 2x + 3
y = 5x + 2  |  5x-y+2=0
2x^2 - y^2 = 4  |  \frac{x^2}{2} - \frac{y^2}{4}=1
x + y < 3  |  3 > y + x
f(x) = 2x  |  y = 2x
f(x) = x + k  |  f(x) = x + c  |  Find all functions $f$ with $f(x+y) = f(x) + y$.
f(n) = n \text{ for all positive integers } n  |  f(n)=n
x = \frac{\pi}{2} + 2n\pi,\ n \in \mathbb{Z}  |  \frac{\pi}{2}+2k\pi \ (k \in Z)
# regions
x \ge 2  |  [2, +\infty)
2 \le x  |  x \geqslant 2
4 > x > -3  |  (-3, 4)
x \in (-\infty, 5) \cup (5, \infty)  |  x \neq 5
\mathbb{R} \setminus \{1, 2\}  |  x \ne 1, x \ne 2
x > 1 \text{ and } x \neq 2  |  (1,2)\cup(2,\infty)
x < -2, x > 6  |  x > 6 \text{ or } x < -2
\text{all real numbers}  |  (-\infty, \infty)
\{t : t \le 0\}  |  \{x \mid x \leq 0\}
(0, 1) \text{ and } (2, 3)  |  (0,1)\cup(2,3)
[a, 2a]  |  a \le x \le 2a
\left[n\pi - \frac{\pi}{4}, n\pi\right]  |  [k\pi-\frac{\pi}{4}, k\pi], k \in \mathbb{Z}
\text{Domain: } [0, \infty), \text{ Range: } (-\infty, 1]  |  \text{domain: } [0,\infty), \text{range: } (-\infty,1]
# lists
7 \text{ dogs and } 12 \text{ cats}  |  12 cats, 7 dogs
\text{Cats: } 12, \text{ Dogs: } 7  |  12 cats, 7 dogs
12, 7  |  12 cats, 7 dogs
4, 6  |  4 \text{ cm}, 6 \text{ cm}
\text{Maximum} = 7, \text{Minimum} = 2  |  2,7
b = 7, a = 2  |  2,7
x_1 = 5, x_2 = -1  |  -1, 5
y = 3, x = 2  |  x = 2, y = 3
(2, 3)  |  x = 2, y = 3
\begin{cases} x = 2 \\ y = 3 \end{cases}  |  (2,3)
x = \pm 3  |  3, -3
x \in \{1, 2\}  |  x = 1 \text{ or } x = 2
(\pm 3, \pm 2)  |  (3,2),(-3,2),(3,-2),(-3,-2)
(x, y) = (1, 2), (3, 4)  |  (3,4),(1,2)
\{(1, 2), (3, 4)\}  |  (3,4),(1,2)
a = b = 3  |  3, 3
2,000, 1,000  |  1000, 2000
# vectors and ratios
(1, 2, 3)  |  \begin{pmatrix} 1 \\ 2 \\ 3 \end{pmatrix}
[[1, 2], [3, 4]]  |  \left[\begin{array}{rr}1 & 2 \\ 3 & 4\end{array}\right]
\frac{1}{2}\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}  |  \begin{pmatrix} 0.5 & 1 \\ 1.5 & 2 \end{pmatrix}
\frac{5}{8}  |  5:8
3 : 4  |  1 : (4/3)
# angles
(2, 90^\circ)  |  (2, \frac{\pi}{2})
-\frac{\pi}{8}  |  -22.5^\circ
\frac{270}{7}^\circ  |  \frac{270}7\text{ degrees}
# choices
b  |  B
\text{(B)}  |  B
B) 23  |  B  |  Which is prime? A. 21  B. 23  C. 25  D. 27
23  |  B  |  Which is prime? A. 21  B. 23  C. 25  D. 27
B  |  23  |  Which is prime? A. 21  B. 23  C. 25  D. 27
23 \text{ (B)}  |  B  |  Which is prime?\n A. 21\n B. 23\n Put the letter in a box.
\text{Granite}  |  B  |  Which is igneous?\n A. Chalk\n B. Granite\n Put the letter in a box.
G  |  G  |  Pick.\n A. 1\n B. 2\n C. 3\n D. 4\n E. 5\n F. 6\n G. 7
0.5  |  C  |  Pick. $\textbf{(A)}\ 1\qquad\textbf{(B)}\ 2\qquad\textbf{(C)}\ \frac{1}{2}\qquad\textbf{(D)}\ 4$
13  |  b  |  Pick. a ) 12 , b ) 13 , c ) 14 , d ) 15 , e ) 16
\text{Yes}  |  True
AC  |  A, C  |  Which are odd? A. 1 B. 2 C. 3 D. 4
A, C  |  AC  |  Which are odd? A. 1 B. 2 C. 3 D. 4
""")

UNEQUAL = _cases(r"""
# a part differs, or is missing
\frac{1}{201!}  |  \frac{1}{200!}
\frac{3^{899}+2}{5 \cdot 3^{900}}  |  \frac{3^{899}+1}{5 \cdot 3^{900}}
2^{500} + \sqrt{3}  |  2^{500} + \sqrt{2}
1 + e^{-400}  |  1 + e^{-401}
x + e^{-90x}  |  x
(10^{-40}, 1)  |  (10^{-41}, 1)
12 cats, 9 dogs  |  12 cats, 7 dogs
7 cats, 12 dogs  |  12 cats, 7 dogs
7, 12  |  12 cats, 7 dogs
I=9  |  I=2
\log_2 8=7  |  \log_2 8=3
\log_3 27=3  |  \log_2 8=3
3=3  |  \log_2 8=3
4  |  \log_3 81=4  |  Rewrite $3^4=81$ in logarithmic form.
\frac{51}{3} \approx 16.67  |  \frac{50}{3} \approx 16.67
2^6 = 65  |  65
-x = 5  |  x = 5
y = 5  |  x = 5
2x = 10  |  10
2**3  |  23
6  |  6 m
6 m  |  6  |  Simplify $2m + 4m - 6m + 6$.
3  |  3 \mathrm{n}  |  Simplify $5n - 2n$.
2  |  2\mathrm{i}
5 \text{ m}  |  5 \text{ m/s}
5 \text{ J}  |  5 \text{ N}
3 \text{ units right}  |  3 \text{ units left}
20\%  |  20\% \text{ decrease}
5 \text{ degrees below zero}  |  5
2\sqrt{3} \text{ km}  |  2\sqrt{3} \text{ cm}
2\sqrt{3} \text{ million}  |  2\sqrt{3}
x  |  |x|
\ln x + C  |  \ln|x| + C
x^2  |  x^2 + C
x - 1  |  \sqrt{(x-1)^2}
\lfloor n/100 \rfloor  |  \lfloor (n+1)/100 \rfloor
\max(x, 101)  |  \max(x, 100)
x  |  \lfloor x \rfloor
2r  |  2R
2n+2  |  2k+2
f(z) = 3x  |  f(z) = 3z
c_1 e^x + c_1 e^{-x}  |  c_1 e^x + c_2 e^{-x}
k\pi, k \in \mathbb{N}  |  k\pi, k \in \mathbb{Z}
I(0) e^{-t}  |  I(0) e^{-2t}
\sin 30  |  \sin 30^\circ
60  |  \frac{\pi}{3}
\frac{\pi}{3}  |  60
BAC  |  ABC
2:15  |  4:30
\frac{24}{97}  |  0.25
85.71  |  \frac{600}{7}
\frac13 = \frac14 = \frac27 = 0.3  |  \frac{1}{4}
\frac13 = \frac14 = \frac27 = 0.3  |  \frac{2}{7}
10^{-9} = 0.0  |  10^{-9}
2 + 2 = 12 = 12  |  12
\text{anything but } 5  |  5
\text{reciprocal of } 5  |  5
\pi  |  \pi k, k \in \mathbb{Z}
mgh  |  Mgh
x + 6  |  \sqrt{(x+6)^2}
\frac{7}{3}  |  2.33  |  What is 1.21 + 1.12?
\$5  |  5 \text{ cents}
300\%  |  3  |  How many apples are left?
# regions and lists
0 < x < 5, x \in \mathbb{N}  |  (0, 5)
(1,3) \text{ or } [1,3]  |  [1,3]
x > 2, x \ge 2  |  x > 2
b = 2, a = 3  |  (2, 3)  |  Find (a,b).
(-3, 4]  |  \{x|-3<x<4\}
y > 2  |  x > 2
x < 1 \text{ and } x > 3  |  x < 1 \text{ or } x > 3
(-\infty, -4]  |  b \le -4 \text{ or } b = 3
[0, \infty]  |  [0, \infty)
x + y > 3  |  x + y < 3
-x - y < -3  |  x + y < 3
\{x | x \ge 3\}, \{x | x > 0\}  |  \{x | x \ge 3\}, \{x | x \ge 0\}
\text{Minimum: } 7, \text{ Maximum: } 2  |  2,7
a = 7, b = 2  |  2,7
x = 3, y = 2  |  x = 2, y = 3
x = 3, y = 2  |  (2, 3)
3, 2  |  x = 2, y = 3
-3  |  -3,-3
(x, y, z) = (4, 7, 5)  |  4,5,7
\text{max at } x = 1  |  \text{min at } x = 1
3; 1  |  1; 3
x_1 = 3, x_2 = 1  |  x_1 = 1, x_2 = 3  |  Solve $x_1 + x_2 = 4$ and $x_2 = 3x_1$.
\begin{pmatrix} 1 & 2 \end{pmatrix}  |  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}^{-1}  |  \begin{pmatrix} 1 & 1/2 \\ 1/3 & 1/4 \end{pmatrix}
(x - y)(x + y) = 0  |  x - y = 0
0 = 0  |  x + y = 1
x = x  |  y = 2x
# choices
B. 25  |  B  |  Which is prime? A. 21  B. 23  C. 25  D. 27
C. 23  |  23  |  Which is prime? A. 21  B. 23  C. 25  D. 27
C  |  23  |  Which is prime? A. 21  B. 23  C. 25  D. 27
B) 23 C) 25  |  B
B, C  |  B
(B), C, D  |  B
(B) \text{ it is green}  |  B  |  Which? A. red B. blue C. green
\text{not B}  |  B
A  |  AC  |  Which are odd? A. 1 B. 2 C. 3 D. 4
X  |  x
""")

UNDONE = _cases(r"""
2^{10}  |  1024
\binom{5}{2}  |  10
48\frac{-16}{1}  |  32
\frac{\sqrt{4}}{4}  |  \frac{1}{2}
x = 48 - 16  |  32
48 - 16 = 48 - 16  |  32
(1 + 2, 4)  |  (3, 4)
1 + 2, 4  |  3, 4
x > 6/2 - 1  |  x > 2
\{48 - 16\}  |  32
48:16  |  3
(90 - 30)^\circ  |  60^\circ
\frac{\pi}{2} - \frac{\pi}{6}  |  60^\circ
\frac{84}{12}  |  7  |  Twelve children share seven dozen sweets. How many does each get?
\frac{6}{8}  |  \frac{3}{4}  |  What is 6 divided by 8?
\frac{12}{16}  |  \frac{3}{4}  |  Write 75\% in lowest terms.
\frac{3}{8}  |  0.375  |  Write $\frac{3}{8}$ as a decimal.
3/8  |  0.375  |  What is 3 divided by 8?
0.375  |  \frac{3}{8}  |  Convert 0.375 to a fraction.
0.35  |  35\%  |  Write 0.35 as a percentage.
\frac{11}{4}  |  2\frac{3}{4}  |  Write 11/4 as a mixed number.
52000000  |  5.2 \times 10^7  |  Write 52 million in scientific notation.
10^3  |  1000  |  What is $10^3$?
16 \text{ dozen}  |  192  |  How many eggs are in 16 dozen?
\frac{100}{7}  |  14.29  |  Divide 100 by 7, and round to two decimal places.
(48 - 16)\pi  |  32\pi
\pi \cdot 5^2  |  25\pi
\sqrt{2304\pi^2} - 16\pi  |  32\pi
2x + 3x  |  5x
\frac{64x}{2}  |  32x
2^{5+7}  |  2^{12}
\sqrt{8} + \sqrt{2}  |  3\sqrt{2}
2\sqrt{50}  |  10\sqrt{2}  |  Simplify $\sqrt{200}$.
200^{1/2}  |  10\sqrt{2}  |  Simplify $\sqrt{200}$.
2^{-1/2}  |  \frac{\sqrt{2}}{2}  |  Rationalize $\frac{1}{\sqrt{2}}$.
\cos\frac{\pi}{4}  |  \frac{\sqrt{2}}{2}  |  Evaluate $\sin\frac{\pi}{4}$.
(2+x)(-2+x)  |  x^2-4  |  Multiply x + 2 by x - 2.
x(x-2) + 2(x-2)  |  x^2-4  |  Simplify (x+2)(x-2).
(x+1)(x+1)  |  x^2+2x+1  |  Simplify $(x+1)^2$.
-4 + x^2  |  (x-2)(x+2)  |  Factor $x^2-4$.
2(x^2-4)  |  2(x-2)(x+2)  |  Factor $2x^2-8$ completely.
-(x-3)  |  3-x  |  Simplify $-(x-3)$.
\frac{6x}{4}  |  \frac{3x}{2}  |  Simplify $\frac{6x}{4}$.
x^{-2}  |  \frac{1}{x^2}  |  Simplify $x^{-2}$.
\frac{x^2-1}{x-1}  |  x+1  |  What does $\frac{x^2-1}{x-1}$ reduce to?
360  |  2^3 \cdot 3^2 \cdot 5  |  Find the prime factorization of 360.
(1+2i)(3-i)  |  5+5i  |  Compute $(1+2i)(3-i)$.
\frac{d}{dx} x^3  |  3x^2  |  Differentiate $x^3$.
(2+3i)(4-i)  |  11+10i  |  Let z = 2+3i and w = 4-i. Compute zw.
(1+\sqrt{2})^4  |  17+12\sqrt{2}
\arctan 1  |  \frac{\pi}{4}
\frac{150\pi}{180}  |  \frac{5\pi}{6}
2(3x+1)+5  |  6x+7  |  Let f(x) = 2x+5 and g(x) = 3x+1. Simplify f(g(x)).
\frac{x^2-1}{x-1}  |  x+1  |  Divide $x^2-1$ by $x-1$.
\sqrt{72}  |  6\sqrt{2}  |  Simplify the square root of 72.
10^3  |  1000  |  Evaluate 10^3. Please reason step by step, and put your final answer in a box.
75\%  |  \frac{3}{4}  |  Write 0.75 as a fraction.
17 \times 10^1  |  170  |  What is 17 * 10?
x \ge 2  |  [2, \infty)  |  Write $x \ge 2$ in interval notation.
2, 3, 1  |  1, 2, 3  |  Arrange in ascending order: 2, 3, 1
2x = 10  |  x = 5
2x > 4  |  x > 2
2x + 3 = 7  |  7  |  Solve $2x + 3 = 7$ and add 5.
y - 2x = 3  |  y = 2x + 3  |  Solve $y - 2x = 3$ for $y$.
2x - y = -3  |  y = 2x + 3  |  Find the line through (0, 3) and (1, 5), in slope-intercept form.
60^\circ  |  \frac{\pi}{3}  |  Convert $60^\circ$ to radians.
\frac{\pi}{3}  |  60^\circ  |  What is $\frac{\pi}{3}$ in degrees?
3, 1, 2  |  1, 2, 3  |  Sort these numbers: 3, 1, 2.
2\begin{pmatrix} 1 \\ 2 \end{pmatrix}  |  \begin{pmatrix} 2 \\ 4 \end{pmatrix}
\begin{pmatrix} 1 \\ 2 \end{pmatrix} + \begin{pmatrix} 1 \\ 2 \end{pmatrix}  |  \begin{pmatrix} 2 \\ 4 \end{pmatrix}
""")
