// Attention over the paged cache, from `projected` to `mixed`.
#pragma once

#include "span.h"

void attend(Worker *worker, const Step *step, const Layer *layer);
