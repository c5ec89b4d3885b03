#include "team.h"

#include <stdatomic.h>
#include <time.h>

#include "placement.h"

enum { SPIN_NS = 100000, NAP_NS = 20000, SPINS_PER_CLOCK_READ = 64, FETCHED_BYTES = 256 };

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t value;  // neighbouring lines are fetched together
} Counter;

struct Team {
    Counter done;
    Counter *ranges;  // by owner: the phase in the high half, tasks taken in the low half
    int threads;
    const OpenMP *openmp;
    Placement placement;
    Body *body;
    const void *job;
};

static int take_from(const Worker *worker, int owner) {
    int start = range_start(worker, owner, worker->tasks);
    uint64_t fresh = worker->phase << 32;
    uint64_t empty = fresh + range_start(worker, owner + 1, worker->tasks) - start;
    _Atomic uint64_t *range = &worker->team->ranges[owner].value;
    uint64_t seen = atomic_load_explicit(range, memory_order_relaxed);
    while (MAX(seen, fresh) < empty) {
        uint64_t taken = MAX(seen, fresh);
        if (atomic_compare_exchange_weak(range, &seen, taken + 1)) return start + (uint32_t)taken;
    }
    return -1;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// False if nothing is left to fetch.
INLINE bool fetch_some(Upcoming *upcoming) {
    if (upcoming->bytes < FETCHED_BYTES) return false;
    for (int stretch = 0; stretch < 2; stretch++) {
        for (int at = 0; at < FETCHED_BYTES; at += CACHE_LINE) prefetch(upcoming->at[stretch] + at);
        upcoming->at[stretch] += FETCHED_BYTES;
    }
    upcoming->bytes -= FETCHED_BYTES;
    return true;
}

// A long wait means that a task's thread was preempted. Sleeping frees this core meanwhile.
static void wait_for(Counter *counter, uint64_t value, Upcoming *upcoming) {
    int64_t since = 0;
    for (int spins = 1; atomic_load(&counter->value) < value; spins++) {
        if (fetch_some(upcoming)) continue;
        relax();
        if (spins % SPINS_PER_CLOCK_READ) continue;
        if (!since) since = now_ns();
        else if (now_ns() - since > SPIN_NS) nanosleep(&(struct timespec){0, NAP_NS}, NULL);
    }
}

static int take(Worker *worker) {
    for (; worker->ranges_emptied < worker->threads; worker->ranges_emptied++) {
        int task = take_from(worker, (worker->index + worker->ranges_emptied) % worker->threads);
        if (task >= 0) return task;
    }
    if (worker->finished) atomic_fetch_add(&worker->team->done.value, worker->finished);
    worker->tasks_before += worker->tasks;
    wait_for(&worker->team->done, worker->tasks_before, &worker->upcoming);
    return -1;
}

int first_task(Worker *worker, int tasks) {
    worker->phase++;
    worker->tasks = tasks;
    worker->finished = worker->ranges_emptied = 0;
    return take(worker);
}

int next_task(Worker *worker) {
    worker->finished++;
    return take(worker);
}

static void join(void *argument) {
    Team *team = argument;
    Worker worker = {.team = team, .threads = team->threads};
    if (team->threads > 1) worker.index = team->openmp->thread_number();
    take_core(&team->placement, worker.index);
#ifdef __x86_64__
    // Decaying states and far-off attention weights underflow, and denormals are slow on x86.
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    team->body(&worker, team->job);
    _mm_setcsr(modes);
#else
    team->body(&worker, team->job);
#endif
}

void team_run(const OpenMP *openmp, int threads, Body *body, const void *job) {
    if (!openmp) threads = 1;
    Counter ranges[threads];
    for (int owner = 0; owner < threads; owner++) atomic_init(&ranges[owner].value, 0);
    Team team = {{0}, ranges, threads, openmp, plan_placement(threads), body, job};
    if (threads > 1) openmp->parallel(join, &team, threads, 0);
    else join(&team);
    leave_core(&team.placement);
}
