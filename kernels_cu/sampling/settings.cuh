// Settings that are either one number, or an array with a value for each request.
#pragma once
#include "common/numbers.cuh"

// A real-valued setting: an array [requests] or [requests, n], or if that is null, `otherwise` for all requests.
struct Reals {
  enum Type : i64 { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT64 };
  Tensor array;
  Type type;
  double otherwise;

  DEVICE double at(i64 request, i64 index = 0) const {
    if (!array.data) return otherwise;
    const char* item = array.at(request, index);
    if (type == FLOAT64) return *reinterpret_cast<const double*>(item);
    if (type == INT64) return *reinterpret_cast<const i64*>(item);
    if (type == FLOAT32) return *reinterpret_cast<const float*>(item);
    return type == FLOAT16 ? to_float(*reinterpret_cast<const float16*>(item))
                           : to_float(*reinterpret_cast<const bfloat16*>(item));
  }
};

// An integer setting: an array [requests], or if that is null, `otherwise` for all requests.
struct Whole {
  Integers array;
  i64 otherwise;
  DEVICE i64 at(i64 request) const { return array.data ? array.at(request) : otherwise; }
};
