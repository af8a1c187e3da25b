// AMX in software, for a processor without it. Elsewhere than on x86 these do nothing.
#pragma once

// From now on the real tile instructions run, and what the hardware refuses ends the process.
void install_tile_model();

// Makes one sum of every product wrong.
void break_tile_model();

// Runs one of a few sequences that the hardware refuses.
void misuse_tiles(int which);
