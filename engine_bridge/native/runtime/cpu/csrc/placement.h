// Keeps a team's threads on cores of their own.
//
// With a thread for every core, no core is idle when one wakes, and Linux often puts two together.
// They then spin on each other at OpenMP's barriers, a whole time slice at a time.
#pragma once

#include <stdbool.h>

typedef struct {
    bool pins;
    unsigned long cores[16];  // a cpu_set_t: where the calling thread may run
} Placement;

Placement plan_placement(int threads);

// Thread 0 is the caller. The others stay where they are put, so that they wake there.
void take_core(const Placement *placement, int thread);

// Frees the caller, since what it starts later would inherit its one core.
void leave_core(const Placement *placement);
