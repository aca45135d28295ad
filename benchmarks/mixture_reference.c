/* Reference free energy F = -log p(y) of a Bayesian normal mixture, with all constants.
 *   cc -O3 -march=native -ffast-math mixture_reference.c -o mixture_reference -lm
 *   ./mixture_reference n D K seed sweeps [base] < table
 * Prints F for base..K components (base defaults to K). At base, p(y) = p(y, c) / P(c | y) for
 * one partition c of the rows: importance sampling gives p(y, c), Gibbs visits give P(c | y).
 * So base must be small enough for a partition to recur. Each further component uses
 *   P(a given component is empty | y, K) = (K - 1) / (n + K - 1) * Z(K - 1) / Z(K).
 * Take standard errors from several seeds, and distrust a step with few visits.
 *
 * Model, on standardised columns j = 1..D with floors f[j] = (smallest gap)^2 / (2 pi):
 *   weights ~ Dirichlet(1), mean ~ N(0, 2^2), log scale[j] ~ uniform(log f[j], 0),
 *   excess[j] ~ inverse gamma(1 + (D - j) / 2, scale[j]), precision = U U', U lower triangular,
 *   U[j][j] = (excess[j] + f[j])^(-1/2), U[j][l] / U[j][j] ~ N(0, excess[j] / (2 scale[j])). */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_N = 1024, MAX_D = 6, MAX_K = 8, MAX_P = MAX_K * MAX_D * (MAX_D + 3) / 2 + MAX_D };
#define FOR(i, end) for (int i = 0; i < (end); i++)
#define PI 3.14159265358979323846
typedef struct { double mean[MAX_D], excess[MAX_D], U[MAX_D][MAX_D]; } Component;
typedef struct { double count, sum[MAX_D], product[MAX_D][MAX_D]; } Moments;

static int n, D, K, label[MAX_N];
static double y[MAX_D][MAX_N], floors[MAX_D], scale[MAX_D];
static Component component[MAX_K];
static Moments moments[MAX_K];
static uint64_t random_state;

static uint64_t scramble(uint64_t x) { /* SplitMix64 */
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}
static double uniform(void) {
    return ((scramble(random_state += 0x9e3779b97f4a7c15) >> 12) + 0.5) * 0x1p-52;
}
static double normal(void) { /* ratio of uniforms; the first test usually spares the logarithm */
    for (;;) {
        double u = uniform(), x = 1.7156 * (uniform() - 0.5) / u;
        if (x * x <= 5 - 5.1362 * u || x * x <= -4 * log(u)) return x;
    }
}
static double gamma_draw(double shape) { /* Marsaglia and Tsang; shape >= 1 */
    for (double d = shape - 1.0 / 3;;) {
        double x = normal(), v = 1 + x / sqrt(9 * d), cube = v * v * v;
        if (v > 0 && log(uniform()) < x * x / 2 + d - d * cube + d * log(cube)) return d * cube;
    }
}
static void cholesky(int size, double a[][MAX_P]) { /* in place, lower triangle */
    FOR(i, size) FOR(j, i + 1) {
        FOR(l, j) a[i][j] -= a[i][l] * a[j][l];
        a[i][j] = i == j ? sqrt(fabs(a[i][i])) : a[i][j] / a[j][j]; /* a zero may round below */
    }
}
static void solve_transposed(int size, double a[][MAX_P], double *x) {
    for (int i = size; i--;) { x[i] /= a[i][i]; FOR(j, i) x[j] -= a[i][j] * x[i]; }
}

static double excess_shape(int j) { return 1 + (D - 1 - j) / 2.0; }
static double row_precision(double excess, int j) { /* prior precision of U[j][l], l < j */
    return 2 * scale[j] * (excess + floors[j]) / excess;
}
static double row_squares(const Component *c, int j) {
    double total = 0;
    FOR(l, j) total += c->U[j][l] * c->U[j][l];
    return total;
}
static double scatter(const Moments *m, const double *mean, int j, int l) {
    return m->product[j][l] - m->sum[j] * mean[l] - (m->sum[l] - m->count * mean[l]) * mean[j];
}
static void tally(void) {
    memset(moments, 0, K * sizeof *moments);
    FOR(i, n) {
        Moments *m = moments + label[i];
        m->count++;
        FOR(j, D) { m->sum[j] += y[j][i]; FOR(l, j + 1) m->product[j][l] += y[j][i] * y[l][i]; }
    }
    FOR(k, K) FOR(j, D) FOR(l, j) moments[k].product[l][j] = moments[k].product[j][l];
}
static void draw_from_prior(Component *c) {
    FOR(j, D) {
        c->mean[j] = 2 * normal(), c->excess[j] = scale[j] / gamma_draw(excess_shape(j));
        c->U[j][j] = 1 / sqrt(c->excess[j] + floors[j]);
        FOR(l, j) c->U[j][l] = normal() / sqrt(row_precision(c->excess[j], j));
    }
}
/* Log density of log excess[j], with the rest of column j of U integrated out. */
static double excess_target(double excess, int j, double count, double residual, double squares) {
    double variance = excess + floors[j];
    return -(excess_shape(j) + j / 2.0) * log(excess) + (j - count) / 2 * log(variance)
           - scale[j] * (1 + squares * variance) / excess - residual / (2 * variance);
}
static void update_component(Component *c, const Moments *m) {
    double a[MAX_D][MAX_P], x[MAX_D] = {0};
    FOR(j, D) FOR(l, D) {
        double precision = 0;
        FOR(r, D) precision += c->U[j][r] * c->U[l][r];
        a[j][l] = m->count * precision + (j == l) / 4.0, x[j] += precision * m->sum[l];
    }
    cholesky(D, a);
    FOR(j, D) { FOR(l, j) x[j] -= a[j][l] * x[l]; x[j] /= a[j][j]; }
    FOR(j, D) c->mean[j] = x[j] + normal();
    solve_transposed(D, a, c->mean);
    FOR(j, D) { /* reversed order makes the last pivot the residual of column j on later ones */
        int last = D - 1 - j;
        FOR(p, last + 1) FOR(q, p + 1) a[p][q] = scatter(m, c->mean, D - 1 - p, D - 1 - q);
        FOR(p, last) a[p][p] += row_precision(c->excess[D - 1 - p], D - 1 - p);
        cholesky(last + 1, a);
        double residual = a[last][last] * a[last][last], squares = row_squares(c, j);
        double now = excess_target(c->excess[j], j, m->count, residual, squares);
        FOR(step, 3) {
            double trial = c->excess[j] * exp((uniform() - 0.5) * 10 / sqrt(D + 1 + m->count));
            double next = excess_target(trial, j, m->count, residual, squares);
            if (next > now || log(uniform()) < next - now) c->excess[j] = trial, now = next;
        }
        c->U[j][j] = 1 / sqrt(c->excess[j] + floors[j]);
        FOR(p, last) x[p] = normal() - a[last][p] * c->U[j][j];
        solve_transposed(last, a, x);
        FOR(p, last) c->U[D - 1 - p][j] = x[p];
    }
}
static void update_parameters(void) {
    FOR(k, K) if (moments[k].count) update_component(component + k, moments + k);
    FOR(j, D) { /* empty components are integrated out here, then redrawn */
        double shape = 0, rate = 0;
        FOR(k, K) if (moments[k].count) {
            double excess = component[k].excess[j];
            shape += excess_shape(j) + j / 2.0;
            rate += (1 + row_squares(component + k, j) * (excess + floors[j])) / excess;
        }
        double trial = gamma_draw(shape) / rate; /* a Metropolis step for the truncated gamma */
        if (trial > floors[j] && trial < 1) scale[j] = trial;
    }
    FOR(k, K) if (!moments[k].count) draw_from_prior(component + k);
}
static void sweep(void) {
    static double density[MAX_K][MAX_N], residual[MAX_N];
    update_parameters();
    FOR(k, K) { /* rows are the inner loops so that they vectorise */
        const Component *c = component + k;
        double weight = gamma_draw(1 + moments[k].count), *row = density[k];
        FOR(i, n) row[i] = 0;
        FOR(l, D) {
            FOR(i, n) residual[i] = 0;
            for (int j = l; j < D; j++)
                FOR(i, n) residual[i] += c->U[j][l] * (y[j][i] - c->mean[j]);
            FOR(i, n) row[i] -= residual[i] * residual[i] / 2;
            weight *= c->U[l][l];
        }
        FOR(i, n) row[i] = weight * exp(row[i] > -600 ? row[i] : -600); /* underflow is slow */
        if (k) FOR(i, n) row[i] += density[k - 1][i];
    }
    FOR(i, n) residual[i] = uniform() * density[K - 1][i], label[i] = 0;
    FOR(k, K - 1) FOR(i, n) label[i] += density[k][i] < residual[i];
    tally();
}

static double log_normal(double x, double precision) {
    return (log(precision / (2 * PI)) - precision * x * x) / 2;
}
static double log_joint(void) { /* data, labels and parameters (positive ones as logarithms) */
    double total = lgamma(K) - lgamma(n + K);
    FOR(j, D) if (scale[j] < floors[j] || scale[j] > 1) return -1e300;
    FOR(j, D) total -= log(-log(floors[j]));
    FOR(k, K) {
        Component *c = component + k;
        total += lgamma(1 + moments[k].count);
        FOR(j, D) c->U[j][j] = 1 / sqrt(c->excess[j] + floors[j]);
        FOR(j, D) {
            double ratio = scale[j] / c->excess[j], shape = excess_shape(j);
            total += log_normal(c->mean[j], 0.25) + shape * log(ratio) - ratio - lgamma(shape);
            FOR(l, j) total += log_normal(c->U[j][l], row_precision(c->excess[j], j));
            total += moments[k].count * log(c->U[j][j] / sqrt(2 * PI));
            FOR(l, D) FOR(r, j + 1)
                total -= c->U[j][r] * c->U[l][r] * scatter(moments + k, c->mean, j, l) / 2;
        }
    }
    return total;
}
/* log p(y, labels), from a Student t fitted to the posterior given the current labels. */
static double log_labelled_evidence(int draws) {
    double *slot[MAX_P], x[MAX_P], centre[MAX_P] = {0}, root[MAX_P][MAX_P] = {{0}};
    int size = 0, positive = D * (K + 1), fit = 30000, degrees = 20;
    FOR(j, D) { slot[size++] = scale + j; FOR(k, K) slot[size++] = component[k].excess + j; }
    FOR(k, K) FOR(j, D) FOR(l, j + 1) /* slot lists the free parameters, positive ones first */
        slot[size++] = l < j ? &component[k].U[j][l] : component[k].mean + j;
    FOR(t, fit) {
        update_parameters();
        FOR(p, size) x[p] = p < positive ? log(*slot[p]) : *slot[p], centre[p] += x[p] / fit;
        FOR(p, size) FOR(q, p + 1) root[p][q] += x[p] * x[q] / fit;
    }
    FOR(p, size) FOR(q, p + 1) root[p][q] -= centre[p] * centre[q];
    cholesky(size, root);
    double total = -1e300, power = (degrees + size) / 2.0;
    double constant = lgamma(power) - lgamma(degrees / 2.0) - size / 2.0 * log(degrees * PI);
    FOR(p, size) constant -= log(root[p][p]);
    FOR(t, draws) {
        double stretch = sqrt(degrees / (2 * gamma_draw(degrees / 2.0))), squares = 0;
        FOR(p, size) {
            double value = centre[p];
            x[p] = stretch * normal(), squares += x[p] * x[p];
            FOR(q, p + 1) value += root[p][q] * x[q];
            *slot[p] = p < positive ? exp(value) : value;
        }
        double log_weight = log_joint() - constant + power * log1p(squares / degrees);
        total = fmax(total, log_weight) + log1p(exp(-fabs(total - log_weight)));
    }
    return total - log(draws);
}
static uint64_t partition_hash(void) { /* the same under relabelling; 0 if a component is empty */
    uint64_t part[MAX_K] = {0}, hash = 0;
    FOR(i, n) part[label[i]] += scramble(i + 1);
    FOR(k, K) { if (!part[k]) return 0; hash += scramble(part[k]); }
    return hash;
}
static double base_free_energy(int sweeps, int *visits) {
    static int seen[1 << 20], best_label[MAX_N];
    uint64_t best = 0;
    FOR(t, sweeps / 10) { /* choosing the partition on a separate stretch avoids selection bias */
        sweep();
        uint64_t hash = partition_hash();
        if (hash && ++seen[hash >> 44] > seen[best >> 44])
            best = hash, memcpy(best_label, label, sizeof label);
    }
    FOR(t, sweeps) sweep(), *visits += best && partition_hash() == best;
    memcpy(label, best_label, sizeof label), tally();
    FOR(t, 1000) update_parameters();
    return log((double)*visits / sweeps) - lgamma(K + 1) - log_labelled_evidence(100000);
}
static double read_table(void) { /* standardises; returns what that takes off F */
    double shift = 0;
    FOR(i, n) FOR(j, D) if (scanf("%lf", &y[j][i]) != 1) fputs("bad table\n", stderr), exit(1);
    FOR(j, D) {
        double mean = 0, variance = 0, gap = 1e9;
        FOR(i, n) mean += y[j][i] / n;
        FOR(i, n) variance += pow(y[j][i] - mean, 2) / n;
        FOR(i, n) y[j][i] = (y[j][i] - mean) / sqrt(variance);
        FOR(i, n) FOR(l, n) if (y[j][i] - y[j][l] > 1e-10) gap = fmin(gap, y[j][i] - y[j][l]);
        floors[j] = fmin(fmax(gap * gap / (2 * PI), 1e-9), 0.5), shift += n * log(variance) / 2;
    }
    return shift;
}
int main(int argc, char **argv) {
    if (argc < 6) return fputs("arguments: n D K seed sweeps [base] < table\n", stderr), 1;
    n = atoi(argv[1]), D = atoi(argv[2]), random_state = scramble(atoi(argv[4]));
    int top = atoi(argv[3]), sweeps = atoi(argv[5]), base = argc > 6 ? atoi(argv[6]) : top;
    if (n < 2 || n > MAX_N || D < 1 || D > MAX_D || base < 1 || base > top || top > MAX_K)
        return fputs("n, D, K or base is out of range\n", stderr), 1;
    double F = read_table();
    for (K = base; K <= top; K++) {
        int visits = 0;
        FOR(j, D) scale[j] = 0.7;
        FOR(k, K) draw_from_prior(component + k);
        FOR(i, n) label[i] = K * uniform();
        tally();
        FOR(t, 20000) sweep();
        if (K == base) F += base_free_energy(sweeps / 5, &visits); /* the base mixes fastest */
        else {
            FOR(t, sweeps) { sweep(); FOR(k, K) visits += !moments[k].count; }
            F += log((double)visits / sweeps / K * (n + K - 1) / (K - 1));
        }
        if (!visits) return fprintf(stderr, "no visits at K = %d: no estimate\n", K), 1;
        printf("K %d F %.4f visits %d\n", K, F, visits);
    }
}
