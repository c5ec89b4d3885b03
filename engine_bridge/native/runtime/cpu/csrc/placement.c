#define _GNU_SOURCE
#include "placement.h"

#ifdef __linux__
#include <sched.h>

Placement plan_placement(int threads) {
    Placement placement;
    cpu_set_t *cores = (cpu_set_t *)placement.cores;
    placement.pins = threads > 1 && sched_getaffinity(0, sizeof placement.cores, cores) == 0 &&
                     CPU_COUNT_S(sizeof placement.cores, cores) == threads;
    return placement;
}

void take_core(const Placement *placement, int thread) {
    static _Thread_local int home = -1;
    if (!placement->pins) return;
    int core = -1;
    for (int seen = 0; seen <= thread;) {
        core++;
        seen += CPU_ISSET_S(core, sizeof placement->cores, (cpu_set_t *)placement->cores) != 0;
    }
    if (thread > 0 && core == home) return;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
    home = core;
}

void leave_core(const Placement *placement) {
    if (placement->pins)
        sched_setaffinity(0, sizeof placement->cores, (cpu_set_t *)placement->cores);
}

#else
Placement plan_placement(int threads) { return (Placement){.pins = false}; }
void take_core(const Placement *placement, int thread) {}
void leave_core(const Placement *placement) {}
#endif
