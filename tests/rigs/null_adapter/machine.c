#include "machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const Model MODELS[] = {
    {"amd", "Null AMD Radeon", 0x1002, 0x73ff, DISCRETE},
    {"amd-integrated", "Null AMD Radeon(TM) Graphics", 0x1002, 0x1681, INTEGRATED},
    {"intel", "Null Intel UHD Graphics", 0x8086, 0x4680, INTEGRATED},
    {"nvidia", "Null NVIDIA GeForce", 0x10de, 0x2504, DISCRETE},
    {"software", "Microsoft Basic Render Driver", 0x1414, 0x008c, SOFTWARE},
};

static Machine the_machine;

static _Noreturn void reject(const char *variable) {
    fprintf(stderr, "null adapter: cannot use %s=%s\n", variable, getenv(variable));
    _exit(2);
}

static uint64_t read_number(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    if (!text || !*text) return otherwise;
    if (text[strspn(text, "0123456789")]) reject(variable);
    return strtoull(text, NULL, 10);
}

static const Model *find_model(const char *keyword) {
    for (size_t index = 0; index < sizeof MODELS / sizeof *MODELS; index++)
        if (strcmp(MODELS[index].keyword, keyword) == 0) return &MODELS[index];
    return NULL;
}

static void read_cards(void) {
    const char *text = getenv("NULL_ADAPTERS");
    if (!text || !*text) text = "amd";
    if (strcmp(text, "none") == 0) return;
    for (char *rest = strdupa(text); rest;) {
        const Model *model = find_model(strsep(&rest, ","));
        if (!model || the_machine.card_count == MAX_CARDS) reject("NULL_ADAPTERS");
        uint32_t index = the_machine.card_count++;
        the_machine.cards[index].model = model;
        the_machine.cards[index].luid = 0x1000 + index;
    }
}

static void read_environment(void) {
    read_cards();
    the_machine.memory_bytes = read_number("NULL_ADAPTER_MB", 8192) << 20;
    the_machine.limit_bytes = read_number("NULL_ADAPTER_LIMIT_MB", UINT64_MAX >> 20) << 20;
    the_machine.has_float64 = read_number("NULL_ADAPTER_FP64", 1);
    the_machine.has_tiled_resources = read_number("NULL_ADAPTER_TILED", 1);
}

Machine *machine(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
    return &the_machine;
}

bool card_reserve(Card *card, uint64_t bytes) {
    if ((card->used_bytes += bytes) <= machine()->limit_bytes) return true;
    card->used_bytes -= bytes;
    return false;
}
