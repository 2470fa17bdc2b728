// Runs grouped-query attention in bf16 through the autograd function, and checks it against plain loops in double.
#include <cmath>
#include <cstdio>
#include <random>

#include "attention.hpp"

namespace {

constexpr int B = 2, S = 100, H = 8, HKV = 2, D = 64;
using Values = std::vector<double>;

struct Answers {
    Values out, dq, dk, dv;
};

Answers reference(const Values &q, const Values &k, const Values &v, const Values &dout) {
    Answers a{Values(q.size()), Values(q.size()), Values(k.size()), Values(v.size())};
    auto dot = [](const double *x, const double *y) { return std::inner_product(x, x + D, y, 0.0); };
    const double scale = 1 / std::sqrt(D);
    for (int row = 0; row < B * S * H; row++) {
        const int at = row * D, position = row / H % S;
        auto key = [&](int j) { return ((row / (S * H) * S + j) * HKV + row % H / (H / HKV)) * D; };
        Values weights;
        for (int j = 0; j <= position; j++) weights.push_back(std::exp(scale * dot(&q[at], &k[key(j)])));
        const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
        for (int j = 0; j <= position; j++) {
            for (int e = 0; e < D; e++) a.out[at + e] += weights[j] / sum * v[key(j) + e];
        }
        for (int j = 0; j <= position; j++) {
            const double p = weights[j] / sum, ds = p * (dot(&dout[at], &v[key(j)]) - dot(&dout[at], &a.out[at]));
            for (int e = 0; e < D; e++) {
                a.dq[at + e] += scale * ds * k[key(j) + e];
                a.dk[key(j) + e] += scale * ds * q[at + e];
                a.dv[key(j) + e] += p * dout[at + e];
            }
        }
    }
    return a;
}

bool is_close(const char *name, const Tensor &tensor, const Values &wanted, double tolerance) {
    const Values found = tensor.values();
    double miss = 0, norm = 0;
    for (size_t n = 0; n < wanted.size(); n++) {
        miss += std::pow(found.at(n) - wanted[n], 2);
        norm += std::pow(wanted[n], 2);
    }
    std::printf("%-4s relative error %.1e, at most %.1e\n", name, std::sqrt(miss / norm), tolerance);
    return std::sqrt(miss / norm) < tolerance;
}

} // namespace

int main() try {
    Attention attention;
    std::printf("%s\n", attention.device_name());
    std::mt19937 generator;
    std::normal_distribution<float> normal;
    auto random = [&](int heads) { return Tensor::bf16({B, S, heads, D}, [&] { return normal(generator); }); };

    Tensor dq, dk, dv, dout = random(H);
    auto leaf = [&](int heads, Tensor *gradient) {
        return Variable{random(heads), [gradient](const Tensor &arrived) { *gradient = arrived; }};
    };
    Variable q = leaf(H, &dq), k = leaf(HKV, &dk), v = leaf(HKV, &dv);
    Variable out = attention(q, k, v);
    out.backward(dout);

    const Answers wanted = reference(q.value.values(), k.value.values(), v.value.values(), dout.values());
    bool right = is_close("out", out.value, wanted.out, 6e-3);
    right &= is_close("dq", dq, wanted.dq, 1.5e-2);
    right &= is_close("dk", dk, wanted.dk, 1.5e-2);
    right &= is_close("dv", dv, wanted.dv, 1.5e-2);
    return right ? 0 : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
