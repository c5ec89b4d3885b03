// A gated-delta layer's convolution and recurrence, from `projected` to `mixed`.
#pragma once

#include "workspace.h"

void recur(Worker *worker, const Step *step, const Layer *layer);
