// The instructions that multiply whole matrices: Intel's AMX, and Arm's i8mm. They give the very
// bits of the vector kernels, so they can be used for some products and not for others.
#pragma once

#include <string>

namespace lowbit {

// "amx", "neon_i8mm", or empty if the processor has neither.
std::string matrix_unit_name();

// Linux saves AMX's registers only for a process that has asked, and kills any other that uses
// them.
bool ask_for_matrix_unit();

struct RaceResult {
  bool has_same_bits;
  double gain;  // The unit's speed, as a multiple of the vector kernels'.
};

// Multiplies made-up weights both ways for a millisecond. The system must have granted the unit.
RaceResult race(int group_size);

// From now on the unit is used for the sizes of group at which it wins its race, and for none if
// the system withholds it.
void use_matrix_unit_where_it_wins();

// A set of group sizes is their sum, since each is a power of two.
int matrix_unit_groups();
void set_matrix_unit_groups(int sizes);
inline bool matrix_unit_takes(int group_size) { return matrix_unit_groups() & group_size; }

}  // namespace lowbit
