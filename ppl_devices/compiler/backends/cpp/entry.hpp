typedef void Stage(char* row, char* scratch, const char* constants, const i64* table);

// Threads that share `next_row` each take a row whenever they are free; a lone thread passes null.
// Returns how many of the rows taken have work left. It is flattened so that the epilogue's members
// become local variables, without which its loops are not vectorised.
extern "C" __attribute__((flatten))
i64 run_rows(const Launch* launch, Stage* stage, char* scratch, i64* next_row) {
    i64 busy = 0, own = 0;
    for (i64 row; (row = next_row ? __sync_fetch_and_add(next_row, 1) : own++) < launch->rows;)
        busy += iterate<Chosen>(*launch, row, [&](char* memory) {
            stage(memory, scratch, launch->constants, launch->table);
        });
    return busy;
}
