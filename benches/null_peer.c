/*
 * iSCSI peers that do next to nothing, so that a benchmark measures the other end.
 *
 *   null_peer target PORT                                   serves reads of zeroes, and discards writes
 *   null_peer read|write PORT NAME BLOCKS DEPTH SECONDS     keeps LUN 0 of the target NAME busy
 *
 * Each command moves one block. Both use 127.0.0.1, and trust their peer. The initiator prints how many
 * commands have succeeded, and in how many seconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/random.h"
#include "iscsi/pdu.h"
#include "scsi/protocol.h"

#define BLOCK 512U
#define TARGET_BLOCKS (2U << 20)
#define WINDOW 128U
#define TO_FULL_FEATURE 0x87

static uint8_t input[MIB], output[MIB];
static size_t received, parsed, queued;
static int connection;

/* A zeroed PDU at the end of the output. */
static uint8_t *put(uint8_t opcode, uint8_t flags, uint32_t length)
{
	uint8_t *pdu = memset(output + queued, 0, ISCSI_BHS_SIZE + align_up(length, 4));
	queued += ISCSI_BHS_SIZE + align_up(length, 4);
	pdu[0] = opcode;
	pdu[1] = flags;
	put_be32(pdu + 4, length);
	return pdu;
}

/* The output is sent only when the input has run out, so that both go in batches. Exits at the end. */
static const uint8_t *next(void)
{
	for (;;) {
		const uint8_t *pdu = input + parsed;
		size_t size = ISCSI_BHS_SIZE + align_up(bhs_data_length(pdu), 4);
		if (received - parsed >= ISCSI_BHS_SIZE && received - parsed >= size) {
			parsed += size;
			return pdu;
		}
		if (queued && write(connection, output, queued) != (ssize_t)queued)
			err(1, "write");
		memmove(input, pdu, received -= parsed);
		parsed = queued = 0;
		ssize_t got = read(connection, input + received, sizeof input / 2 - received);
		if (got <= 0)
			errx(1, "the connection has ended");
		received += (size_t)got;
	}
}

/* Returns the answer's data. */
static uint8_t *answer(const uint8_t *request, uint8_t opcode, uint8_t flags, uint32_t length)
{
	static uint32_t status_number;
	uint32_t expected = get_be32(request + 24) + !(request[0] & ISCSI_IMMEDIATE);
	uint8_t *pdu = put(opcode, flags, length);
	memcpy(pdu + 16, request + 16, 4);
	put_be32(pdu + 20, opcode == ISCSI_NOP_IN || opcode == ISCSI_DATA_IN ? UINT32_MAX : 0);
	put_be32(pdu + 24, status_number++);
	put_be32(pdu + 28, expected);
	put_be32(pdu + 32, expected + WINDOW - 1);
	return pdu + ISCSI_BHS_SIZE;
}

/* Agrees to everything, by repeating each key but the names. */
static void accept_login(const uint8_t *request)
{
	char keys[8192];
	size_t length = 0;
	const char *text = (const char *)request + ISCSI_BHS_SIZE, *end = text + bhs_data_length(request);
	for (; text < end; text += strlen(text) + 1) {
		const char *reply = strstr(text, "TargetName=") ? "TargetPortalGroupTag=1" : text;
		if (!strstr(reply, "Name=") && !strstr(reply, "Alias=") && !strstr(reply, "SessionType="))
			length += (size_t)snprintf(keys + length, sizeof keys - length, "%s", reply) + 1;
	}
	uint8_t *data =
		memcpy(answer(request, ISCSI_LOGIN_RESPONSE, request[1], (uint32_t)length), keys, length);
	memcpy(data - ISCSI_BHS_SIZE + 8, request + 8, 6);
	put_be16(data - ISCSI_BHS_SIZE + 14, request[1] == TO_FULL_FEATURE);
}

static void execute(const uint8_t *command)
{
	const uint8_t *cdb = command + 32;
	uint32_t length = get_be32(command + 20);
	bool is_known = cdb[0] == SCSI_READ_10 || cdb[0] == SCSI_SERVICE_ACTION_IN_16 ||
			(cdb[0] == SCSI_INQUIRY && !cdb[1]);
	if (!(command[1] & ISCSI_READS)) {
		answer(command, ISCSI_RESPONSE, ISCSI_FINAL, 0);
	} else if (!is_known) {
		uint8_t *sense = answer(command, ISCSI_RESPONSE, ISCSI_FINAL, 10);
		memcpy(sense, (uint8_t[]){0, 8, 0x72, SCSI_ILLEGAL_REQUEST, 0x20}, 5);
		(sense - ISCSI_BHS_SIZE)[BHS_STATUS] = SCSI_CHECK_CONDITION;
	} else {
		uint8_t *data = answer(command, ISCSI_DATA_IN, ISCSI_FINAL | ISCSI_HAS_STATUS, length);
		if (cdb[0] == SCSI_INQUIRY) {
			memcpy(data, (uint8_t[]){0, 0, 6, 2, 31, 0, 0, 2}, 8);
		} else if (cdb[0] == SCSI_SERVICE_ACTION_IN_16) {
			put_be64(data, TARGET_BLOCKS - 1);
			put_be32(data + 8, BLOCK);
		}
	}
}

static void serve(void)
{
	for (;;) {
		const uint8_t *request = next();
		if (likely(bhs_opcode(request) == ISCSI_COMMAND))
			execute(request);
		else if (bhs_opcode(request) == ISCSI_LOGIN_REQUEST)
			accept_login(request);
		else if (bhs_opcode(request) == ISCSI_NOP_OUT)
			answer(request, ISCSI_NOP_IN, ISCSI_FINAL, 0);
		else
			answer(request, ISCSI_LOGOUT_RESPONSE, ISCSI_FINAL, 0);
	}
}

/* Each connection has a process of its own. */
static void run_target(int listener, const struct sockaddr_in *address)
{
	(void)signal(SIGCHLD, SIG_IGN);
	if (bind(listener, (const void *)address, sizeof *address) || listen(listener, 16))
		err(1, "cannot listen");
	while ((connection = accept(listener, NULL, NULL)) >= 0) {
		if (fork() == 0)
			serve();
		close(connection);
	}
}

static void send_command(uint8_t opcode, uint32_t block)
{
	static uint32_t number;
	uint8_t direction = opcode == SCSI_WRITE_10 ? ISCSI_WRITES : opcode == SCSI_READ_10 ? ISCSI_READS : 0;
	uint8_t *pdu = put(ISCSI_COMMAND, ISCSI_FINAL | direction | ISCSI_SIMPLE_TASK,
			   direction == ISCSI_WRITES ? BLOCK : 0);
	put_be32(pdu + 16, number);
	put_be32(pdu + 20, direction ? BLOCK : 0);
	put_be32(pdu + 24, number++);
	pdu[32] = opcode;
	put_be32(pdu + 34, block);
	put_be16(pdu + 39, direction != 0);
}

static void log_in(const char *name)
{
	char keys[512];
	int length = snprintf(keys, sizeof keys,
			      "InitiatorName=iqn.2026-01.test.bench:null%cTargetName=%s%cSessionType=Normal",
			      0, name, 0);
	uint8_t *login = put(ISCSI_LOGIN_REQUEST | ISCSI_IMMEDIATE, TO_FULL_FEATURE, (uint32_t)length + 1);
	memcpy(login + ISCSI_BHS_SIZE, keys, (size_t)length);
	login[8] = 0x80;
	put_be32(login + 10, (uint32_t)getpid());
	if (get_be16(next() + 36))
		errx(1, "the login was refused");
	/* This takes the unit attention of a new session. */
	send_command(SCSI_TEST_UNIT_READY, 0);
	next();
}

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void run_initiator(uint8_t opcode, uint32_t blocks, uint32_t depth, double seconds)
{
	struct random random = {(uint64_t)getpid()};
	uint64_t sent = 0, answered = 0;
	double start = now();
	for (bool goes_on = true; goes_on || answered < sent; answered++) {
		for (; goes_on && sent - answered < depth; sent++)
			send_command(opcode, (uint32_t)random_below(&random, blocks));
		const uint8_t *reply = next();
		if (reply[BHS_STATUS] ||
		    (bhs_opcode(reply) != ISCSI_RESPONSE && !(reply[1] & ISCSI_HAS_STATUS)))
			errx(1, "a command has failed");
		goes_on &= answered % 256 || now() - start < seconds;
	}
	printf("%llu %f\n", (unsigned long long)answered, now() - start);
}

int main(int count, char **words)
{
	bool is_target = count == 3 && strcmp(words[1], "target") == 0;
	if (!is_target && count != 7)
		errx(2, "usage: null_peer target PORT, or read|write PORT NAME BLOCKS DEPTH SECONDS");
	struct sockaddr_in address = {.sin_family = AF_INET,
				      .sin_port = htons((uint16_t)strtoul(words[2], NULL, 10)),
				      .sin_addr = {htonl(INADDR_LOOPBACK)}};
	connection = socket(AF_INET, SOCK_STREAM, 0);
	(void)setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	/* As iserd does for a near peer. */
	(void)setsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
	if (is_target) {
		run_target(connection, &address);
		return 1;
	}
	if (connect(connection, (void *)&address, sizeof address))
		err(1, "cannot connect");
	log_in(words[3]);
	run_initiator(strcmp(words[1], "write") == 0 ? SCSI_WRITE_10 : SCSI_READ_10,
		      (uint32_t)strtoul(words[4], NULL, 10), (uint32_t)strtoul(words[5], NULL, 10),
		      strtod(words[6], NULL));
	return 0;
}
