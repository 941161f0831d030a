// The tick of _tick.py for the CPU, where a branch costs less than the work that it avoids. Both
// take the same tensors and random numbers, and a test holds them to the same draws.
//
// _native.py puts before this text the type `real`, the constants, and `struct Chain`: one chain's
// part of each tensor of the Tree and the Workspace, under its name there.

extern "C" double exp(double) noexcept;
extern "C" double log1p(double) noexcept;
extern "C" double pow(double, double) noexcept;
extern "C" double sqrt(double) noexcept;
extern "C" double fabs(double) noexcept;

#define INFINITE __builtin_inf()
#define EACH(i) _Pragma("omp simd") for (i64 i = 0; i < n; ++i)

typedef void RunStage(const i64* table, i64 scratch, i64 row, i64 row_bytes, i64 count);

struct Run {
    i64 chains, dimension, rank, slots;
    const i64* tensors;  // for each field of Chain, an address and the bytes between chains
    // The compiled density: a row of memory for each chain, and its input and outputs in the first.
    i64 rows, row_bytes, position, log_density, gradient;
    RunStage* run_stage;
    const i64* table;
};

namespace {

struct Walker : Chain {
    const i64 n, rank, slots;
    real* const input;
    const real& log_density;
    const real* const raw_gradient;

    Walker(const Run& run, i64 chain)
        : n(run.dimension), rank(run.rank), slots(run.slots),
          input((real*)(run.position + chain * run.row_bytes)),
          log_density(*(real*)(run.log_density + chain * run.row_bytes)),
          raw_gradient((real*)(run.gradient + chain * run.row_bytes)) {
        i64* fields = (i64*)static_cast<Chain*>(this);
        for (i64 k = 0; k < i64(sizeof(Chain) / sizeof(i64)); ++k)
            fields[k] = run.tensors[2 * k] + chain * run.tensors[2 * k + 1];
    }

    bool has_finished() const { return *slot == slots - 1; }

    void copy(real* to, const real* from) const { __builtin_memcpy(to, from, n * sizeof(real)); }

    __attribute__((noinline)) double dot(const real* a, const real* b) const {
        double total = 0;
#pragma omp simd reduction(+ : total)
        for (i64 i = 0; i < n; ++i) total += a[i] * b[i];
        return total;
    }

    // The directions are orthogonal, so they can be taken one at a time.
    void stretch(real* vector) const {
        for (i64 k = 0; k < rank; ++k) {
            if (metric_stretch[k] == 1) continue;
            const real* direction = metric_directions + k * n;
            const real along = dot(direction, vector) * (metric_stretch[k] - 1);
            EACH(i) vector[i] += along * direction[i];
        }
    }

    // Returns whether the new subtree has turned within itself; see _turning.py.
    bool find_turns(i64 row, i64 lowest) {
        for (i64 r = lowest; r < row; ++r) {
            const real *first = stack_momentum + r * n, *before = stack_momentum_before + r * n;
            EACH(i) spare[i] = momentum_sum[i] - stack_sum_before[r * n + i];
            const double last = dot(spare, momentum);
            if (last <= 0 || dot(spare, first) <= 0) {
                if (r > 0) return true;
                *turned = true;
            }
            if (r == lowest) continue;
            EACH(i) spare[i] += before[i];
            if (dot(spare, before) <= 0 || dot(spare, momentum) <= 0) {
                if (r > 1) return true;
                *turned = true;
            }
        }
        return false;
    }

    void update_step_size(real acceptance) {
        const real count = *step_size_updates += 1;
        *step_size_error_sum += *target_accept - acceptance;
        *step_size_log_step =
            *step_centre - *step_size_error_sum * sqrt(count) / (SHRINKAGE * (count + STABILISER));
        *step_size_log_step_average +=
            pow(count, -FORGETTING) * (*step_size_log_step - *step_size_log_step_average);
    }

    void keep_draw(bool diverged, bool at_limit) {
        const real acceptance = *acceptance_sum / *leaf;
        if (adapting[*slot]) update_step_size(acceptance);
        const real summary[] = {
            *chosen_log_density, *chosen_energy, real(fabs(*step)), real(*leaf), acceptance,
            real(diverged), real(at_limit && !*turned), *step_size_log_step,
            *step_size_log_step_average, *step_size_error_sum, *step_size_updates};
        static_assert(sizeof summary == NUMBERS_PER_DRAW * sizeof(real));
        __builtin_memcpy(numbers + *slot * NUMBERS_PER_DRAW, summary, sizeof summary);
        copy(positions + *slot * n, chosen_position);
        copy(gradients + *slot * n, chosen_gradient);
    }

    void begin_draw() {
        const real* fresh = momenta + ++*slot * n;
        copy(position, chosen_position), copy(far_position, chosen_position);
        copy(gradient, chosen_gradient), copy(far_gradient, chosen_gradient);
        copy(momentum, fresh), copy(far_momentum, fresh);
        copy(momentum_sum, fresh), copy(stack_momentum, fresh);
        *first_energy = *chosen_energy = 0.5 * dot(fresh, fresh) - *chosen_log_density;
        *step = exp(*step_size_log_step);
        *leaf = *log_weight = *acceptance_sum = *turned = 0;
    }

    void exchange(real* a, real* b) const { copy(spare, a), copy(a, b), copy(b, spare); }

    static double log_add(double a, double b) { return (a > b ? a : b) + log1p(exp(-fabs(a - b))); }

    void tick(const real* noise) {
        real half_step = 0.5 * *step;
        EACH(i) gradient[i] = metric_scale[i] * raw_gradient[i];
        stretch(gradient);
        EACH(i) momentum[i] = half_momentum[i] + half_step * gradient[i];
        const real energy = 0.5 * dot(momentum, momentum) - log_density;
        const real gain = *first_energy - energy;
        const bool sound = gain > -LARGEST_ENERGY_ERROR && gain < INFINITE;

        bool valid = sound;
        if (sound) {
            *acceptance_sum += gain < 0 ? exp(gain) : 1;
            *subtree_log_weight = log_add(*subtree_log_weight, gain);
            if (noise[0] < exp(gain - *subtree_log_weight)) {
                copy(candidate_position, position), copy(candidate_gradient, gradient);
                *candidate_log_density = log_density, *candidate_energy = energy;
            }
            const i64 row = plan[2 * *leaf];
            if (*leaf % 2 == 0) {  // No span begins at an odd leaf.
                copy(stack_momentum + row * n, momentum);
                copy(stack_sum_before + row * n, momentum_sum);
                copy(stack_momentum_before + row * n, last_momentum);
            }
            EACH(i) momentum_sum[i] += momentum[i];
            valid = !find_turns(row, plan[2 * *leaf + 1]);
        }
        const bool doubled = valid && (*leaf & (*leaf + 1)) == 0;
        if (doubled && noise[1] < exp(*subtree_log_weight - *log_weight)) {
            copy(chosen_position, candidate_position), copy(chosen_gradient, candidate_gradient);
            *chosen_log_density = *candidate_log_density, *chosen_energy = *candidate_energy;
        }
        const bool at_limit = doubled && *leaf >= *last_leaf;
        const bool done = !valid || (doubled && *turned) || at_limit, heads = noise[2] < 0.5;
        if (done) {
            keep_draw(!sound, at_limit);
            begin_draw();
        } else if (doubled) {
            *log_weight = log_add(*log_weight, *subtree_log_weight);
            if (heads) {
                exchange(position, far_position), exchange(gradient, far_gradient);
                exchange(momentum, far_momentum), copy(stack_momentum, far_momentum);
            }
        }
        if (done || doubled) {
            *subtree_log_weight = -INFINITE;
            if (heads) *step = -*step;
        }

        ++*leaf;
        const real whole_step = *step;
        half_step = 0.5 * whole_step;
        copy(last_momentum, momentum);
        EACH(i) spare[i] = half_momentum[i] = momentum[i] + half_step * gradient[i];
        stretch(spare);
        EACH(i) input[i] = position[i] += whole_step * metric_scale[i] * spare[i];
    }
};

}  // namespace

// Makes `ticks` ticks of `count` chains, one chain after another. With no table the density has
// been run already, and `ticks` is 1. Returns how many of the chains have draws left to make.
extern "C" i64 advance(const Run* run, const real* noise, i64 ticks, i64 scratch, i64 first,
                       i64 count) {
    i64 unfinished = 0;
    for (i64 chain = first; chain < first + count; ++chain) {
        Walker walker(*run, chain);
        for (i64 t = 0; t < ticks && !walker.has_finished(); ++t) {
            if (run->table)
                run->run_stage(run->table, scratch, run->rows + chain * run->row_bytes, 0, 1);
            walker.tick(noise + (t * run->chains + chain) * UNIFORMS_PER_TICK);
        }
        unfinished += !walker.has_finished();
    }
    return unfinished;
}
