// The tick of tick.py for the CPU and for CUDA, where a branch costs less than the work that it
// avoids. Both forms take the same tensors and random numbers, and must give the same draws.
//
// It is the epilogue of the density's graph (see routines.hpp). Lane k owns elements k, k +
// LANES... of every vector and has its own copy of every scalar, so only sums need a barrier.
// native.py puts the type `Real` and the constants before this text.

typedef unsigned long long u64;
typedef Wide<Real> Total;

#define EVERY(i) for (int i = LANE; i < DIMENSION; i += LANES)
#define EACH(i) SIMD EVERY(i)

// These three give the numbers of their namesakes in random.py.
inline u64 fold(u64 key, u64 counter) {
    u64 bits = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
    return bits ^ bits >> 31;
}
inline Real uniform(u64 bits) {
    constexpr int DIGITS = sizeof(Real) == 8 ? 52 : 23;
    return (Real(i64(bits >> (64 - DIGITS))) + Real(0.5)) * Real(1. / (1LL << DIGITS));
}
inline Real normal(u64 bits) {
    const Total radius = (Real(int(bits >> 33)) + Real(0.5)) * Real(0x1p-31);
    const Total turns = Real(int(bits & 0x7FFFFFFF)) * Real(0x1p-31);
    return sqrt(-2 * log(radius)) * cos_of_turns(turns);
}

// A GPU's compiler is slow, and would otherwise write each call of these out in full.
OUT_OF_LINE Total exp_of(Total x) { return exp(x); }
OUT_OF_LINE Total log_of(Total x) { return log(x); }

inline Total log_add(Total a, Total b) {
    const Total larger = a > b ? a : b;
    return fabs(a - b) > 40 ? larger : larger + log_of(1 + exp_of(-fabs(a - b)));
}

struct Point {
    Real *position, *gradient, log_density, energy;
};
struct End {
    Real *position, *gradient, *momentum;
};

struct Epilogue {
    // One chain's part of the Tree, of the Workspace, and of the density's memory.
    Real *position, *half_momentum, *last_momentum, step, *momentum_sum, first_energy;
    End far;
    Point chosen, candidate;
    Real log_weight, subtree_log_weight, acceptance_sum;
    Real log_step, log_step_average, error_sum, updates;
    i64 leaf, slot, steps;
    bool turned;

    const Real *scale, *directions, *stretches;
    const i64* plan;
    const bool* adapting;
    Real target_accept, step_centre;
    i64 last_leaf, key, first_iteration, last_slot, rank;
    Real *stack_momentum, *stack_sum_before, *stack_momentum_before;
    Real *positions, *gradients, *numbers, *rejected;

    Real *gradient, *momentum, *spare, *input;
    const Real *log_density, *raw_gradient;
    const bool* guard_failed;

    const i64* arguments;  // for each tensor, its address and the bytes between chains
    i64 chain;

    // In the order of their tensors in native.py. Only the first list changes.
    template <class Visit> void visit_changing(Visit visit) {
        visit(position, half_momentum, last_momentum, step, far.position, far.gradient,
              far.momentum, momentum_sum, leaf, first_energy, chosen.position, chosen.gradient,
              chosen.log_density, chosen.energy, log_weight, candidate.position, candidate.gradient,
              candidate.log_density, candidate.energy, subtree_log_weight, turned, acceptance_sum,
              log_step, log_step_average, error_sum, updates, slot, steps);
    }
    template <class Visit> void visit_fixed(Visit visit) {
        visit(key, first_iteration, scale, directions, stretches, plan, last_leaf, target_accept,
              step_centre, adapting, stack_momentum, stack_sum_before, stack_momentum_before,
              positions, gradients, numbers, rejected, last_slot, rank, gradient, momentum, spare,
              input, log_density, raw_gradient, guard_failed);
    }
    template <class T> static void load(T*& vector, i64 address) { vector = (T*)address; }
    template <class T> static void load(T& scalar, i64 address) { scalar = *(T*)address; }
    template <class T> static void store(T*&, i64) {}
    template <class T> static void store(T& scalar, i64 address) { *(T*)address = scalar; }

    void begin(const i64* table, i64 row) {
        arguments = table, chain = row;
        const auto load_all = [&](auto&... x) {
            ((load(x, table[0] + row * table[1]), table += 2), ...);
        };
        visit_changing(load_all), visit_fixed(load_all);
        while (rank > 0 && stretches[rank - 1] == 1) --rank;
        copy(input, position);
    }

    void end() {
        const i64* table = arguments;
        if (LANE == 0)
            visit_changing(
                [&](auto&... x) { ((store(x, table[0] + chain * table[1]), table += 2), ...); });
    }

    bool is_busy() const { return slot < last_slot; }

    static void copy(Real* to, const Real* from) {
        EACH(i) to[i] = from[i];
    }

    static void exchange(Real* a, Real* b) {
        EACH(i) {
            const Real first = a[i];
            a[i] = b[i], b[i] = first;
        }
    }

    static Total kinetic_energy(const Real* vector) {
        Total squares = 0;
        SIMD_SUM(squares) EVERY(i) squares += vector[i] * vector[i];
        Total totals[] = {squares};
        reduce_lanes<Sum>(totals);
        return totals[0] / 2;
    }

    // The directions are orthogonal, so they can be taken a few at a time.
    void stretch(Real* vector) const {
        for (int k = 0; k < rank; k += 4) {
            const Real* along[4];
            Real extra[4];
            for (int m = 0; m < 4; ++m) {
                along[m] = directions + i64(k + m < rank ? k + m : k) * DIMENSION;
                extra[m] = k + m < rank ? stretches[k + m] - 1 : 0;
            }
            const Real *p = along[0], *q = along[1], *r = along[2], *s = along[3];
            Total a = 0, b = 0, c = 0, d = 0;
            SIMD_SUM(a, b, c, d) EVERY(i) {
                const Real x = vector[i];
                a += p[i] * x, b += q[i] * x, c += r[i] * x, d += s[i] * x;
            }
            Total dots[] = {a, b, c, d};
            reduce_lanes<Sum>(dots);
            for (int m = 0; m < 4; ++m) extra[m] *= dots[m];
            const Real e = extra[0], f = extra[1], g = extra[2], h = extra[3];
            EACH(i) vector[i] += (e * p[i] + f * q[i]) + (g * r[i] + h * s[i]);
        }
    }

    // Returns whether the new subtree has turned within itself; see _turning.py.
    bool find_turns(i64 row, i64 lowest) {
        for (i64 r = lowest; r < row; ++r) {
            const Real* first = stack_momentum + r * DIMENSION;
            const Real* sum_before = stack_sum_before + r * DIMENSION;
            const Real* before = stack_momentum_before + r * DIMENSION;
            Total a = 0, b = 0, c = 0, d = 0;
            SIMD_SUM(a, b, c, d) EVERY(i) {
                const Real span = momentum_sum[i] - sum_before[i], widened = span + before[i];
                a += span * momentum[i], b += span * first[i];
                c += widened * momentum[i], d += widened * before[i];
            }
            Total dots[] = {a, b, c, d};
            reduce_lanes<Sum>(dots);
            const bool whole = dots[0] <= 0 || dots[1] <= 0;
            const bool wide = r > lowest && (dots[2] <= 0 || dots[3] <= 0);
            if ((whole && r > 0) || (wide && r > 1)) return true;
            turned |= whole || wide;
        }
        return false;
    }

    void update_step_size(Real acceptance) {
        updates += 1, error_sum += target_accept - acceptance;
        const Total log_updates = log_of(updates);
        log_step = step_centre -
                   error_sum * exp_of(log_updates / 2) / Real(SHRINKAGE * (updates + STABILISER));
        log_step_average += exp_of(Real(-FORGETTING) * log_updates) * (log_step - log_step_average);
    }

    void keep_draw(bool diverged, bool at_limit) {
        const Real acceptance = acceptance_sum / leaf;
        if (adapting[slot]) update_step_size(acceptance);
        const Real summary[] = {chosen.log_density,
                                chosen.energy,
                                Real(fabs(step)),
                                Real(leaf),
                                acceptance,
                                Real(diverged),
                                Real(at_limit && !turned),
                                log_step,
                                log_step_average,
                                error_sum,
                                updates};
        static_assert(sizeof summary == NUMBERS_PER_DRAW * sizeof(Real));
        if (LANE == 0)
            for (int k = 0; k < NUMBERS_PER_DRAW; ++k)
                numbers[slot * NUMBERS_PER_DRAW + k] = summary[k];
        copy(positions + slot * DIMENSION, chosen.position);
        copy(gradients + slot * DIMENSION, chosen.gradient);
        if (HAS_GUARDS)
            EACH(i) rejected[slot * DIMENSION + i] = *guard_failed ? position[i] : NOT_A_NUMBER;
    }

    void begin_draw() {
        const u64 stream = fold(fold(key, MOMENTUM_STREAM), first_iteration + ++slot);
        EACH(i) momentum[i] = normal(fold(stream, i));
        EACH(i) {
            far.position[i] = position[i] = chosen.position[i];
            far.gradient[i] = gradient[i] = chosen.gradient[i];
            far.momentum[i] = momentum_sum[i] = stack_momentum[i] = momentum[i];
        }
        first_energy = chosen.energy = kinetic_energy(momentum) - chosen.log_density;
        step = exp_of(log_step);
        leaf = log_weight = acceptance_sum = turned = 0;
    }

    // Finishes the leapfrog step with the density that was just computed, and begins the next.
    void run() {
        const u64 noise = fold(fold(key, TICK_STREAM), steps++);
        EACH(i) gradient[i] = scale[i] * raw_gradient[i];
        stretch(gradient);
        const Real last_half = step / 2;
        EACH(i) momentum[i] = half_momentum[i] + last_half * gradient[i];
        const Real energy = kinetic_energy(momentum) - *log_density, gain = first_energy - energy;
        const bool sound = gain > -LARGEST_ENERGY_ERROR && gain < INFINITE;

        bool valid = sound;
        if (sound) {
            acceptance_sum += gain < 0 ? exp_of(gain) : 1;
            subtree_log_weight = log_add(subtree_log_weight, gain);
            if (uniform(fold(noise, 0)) < exp_of(gain - subtree_log_weight)) {
                copy(candidate.position, position), copy(candidate.gradient, gradient);
                candidate.log_density = *log_density, candidate.energy = energy;
            }
            const i64 row = plan[2 * leaf];
            if (leaf % 2 == 0) {  // No span begins at an odd leaf.
                copy(stack_momentum + row * DIMENSION, momentum);
                copy(stack_sum_before + row * DIMENSION, momentum_sum);
                copy(stack_momentum_before + row * DIMENSION, last_momentum);
            }
            EACH(i) momentum_sum[i] += momentum[i];
            valid = !find_turns(row, plan[2 * leaf + 1]);
        }
        const bool doubled = valid && (leaf & (leaf + 1)) == 0;
        if (doubled && uniform(fold(noise, 1)) < exp_of(subtree_log_weight - log_weight)) {
            copy(chosen.position, candidate.position), copy(chosen.gradient, candidate.gradient);
            chosen.log_density = candidate.log_density, chosen.energy = candidate.energy;
        }
        const bool at_limit = doubled && leaf >= last_leaf,
                   heads = uniform(fold(noise, 2)) < Real(0.5);
        const bool done = !valid || (doubled && turned) || at_limit;
        if (done) {
            if (first_energy == first_energy) keep_draw(!sound, at_limit);  // NaN in a resting tree
            begin_draw();
        } else if (doubled) {
            log_weight = log_add(log_weight, subtree_log_weight);
            if (heads) {
                exchange(position, far.position), exchange(gradient, far.gradient);
                exchange(momentum, far.momentum), copy(stack_momentum, far.momentum);
            }
        }
        if (done || doubled) {
            subtree_log_weight = -INFINITE;
            if (heads) step = -step;
        }

        ++leaf;
        const Real whole = step, half = step / 2;
        EACH(i) {
            last_momentum[i] = momentum[i];
            spare[i] = half_momentum[i] = momentum[i] + half * gradient[i];
        }
        stretch(spare);
        EACH(i) input[i] = position[i] += whole * scale[i] * spare[i];
    }
};
