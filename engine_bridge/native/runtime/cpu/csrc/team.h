// Shares the tasks of a step among threads.
//
// Every thread runs the same sequence of phases. In each it works through its own range of tasks,
// then takes what is left of the others'. A phase ends when its tasks are done, not when all
// threads have arrived, so a thread that has lost its core holds up one task at most.
#pragma once

#include "vector.h"

typedef struct Team Team;

// Two stretches of memory that a thread is soon to read.
typedef struct {
    const char *at[2];
    size_t bytes;  // left of each
} Upcoming;

typedef struct {
    Team *team;
    int index, threads;
    uint64_t phase;
    uint64_t tasks_before;  // in all earlier phases
    int tasks, finished;    // in this phase; finished by this thread and not yet reported
    int ranges_emptied;
    Upcoming upcoming;  // fetched while it waits for the others
} Worker;

// The OpenMP runtime that torch has loaded: a second pool of threads would fight with its own.
typedef struct {
    void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} OpenMP;

typedef void Body(Worker *worker, const void *job);

// With no runtime, the caller works alone.
void team_run(const OpenMP *openmp, int threads, Body *body, const void *job);

int first_task(Worker *worker, int tasks);
int next_task(Worker *worker);  // -1 once every task of the phase is done, by whichever thread

// One phase. Never leave the loop early.
#define FOR_TASKS(worker, task, tasks) \
    for (int task = first_task(worker, tasks); task >= 0; task = next_task(worker))

// One phase with a row for a task, handed out a few at a time.
#define FOR_ROWS(worker, row, rows)                                              \
    for (int batch_ = ceil_div(rows, 8 * (worker)->threads); batch_; batch_ = 0) \
        FOR_TASKS(worker, task_, ceil_div(rows, batch_))                         \
            for (int row = task_ * batch_; row < MIN(rows, (task_ + 1) * batch_); row++)

INLINE int range_start(const Worker *worker, int owner, int tasks) {
    return (int)((int64_t)tasks * owner / worker->threads);
}
