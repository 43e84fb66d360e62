/* Bringing paths up and down, and passing deferred errors to their disks. */
#include "scsi/path.h"

#include <string.h>

void scsi_path_take_down(struct scsi_path *path, enum block_path_end why)
{
	struct scsi_link *link = path->link;
	struct scsi_paths *paths = path->paths;
	if (!link)
		return;
	scsi_link_leave(&path->user);
	path->link = NULL;
	paths->block.path_down(paths->block.user, (uint32_t)(path - paths->each), why);
	/* The link stays up, but the LUN may now be another disk: recall commands, and distrust answers. */
	if (why == PATH_CLOSED || why == PATH_CHANGED) {
		path->generation++;
		scsi_link_recall(link, path->address.lun);
	}
}

static struct scsi_path *path_at(struct block_paths *paths, uint32_t index)
{
	return &container_of(paths, struct scsi_paths, block)->each[index];
}

void block_path_close(struct block_paths *paths, uint32_t index)
{
	scsi_path_take_down(path_at(paths, index), PATH_CLOSED);
}

void block_path_invalidate(struct block_paths *paths, uint32_t index, bool needs_start)
{
	struct scsi_path *path = path_at(paths, index);
	path->stops += path->link && needs_start;
	scsi_path_take_down(path, PATH_CHANGED);
}

void block_path_recall(struct block_paths *paths, uint32_t index)
{
	scsi_link_recall(path_at(paths, index)->link, path_at(paths, index)->address.lun);
}

void block_path_withdraw(struct block_paths *paths, uint32_t index)
{
	scsi_link_withdraw(path_at(paths, index)->link, path_at(paths, index)->address.lun);
}

uint32_t block_path_load(struct block_paths *paths, uint32_t index)
{
	return path_at(paths, index)->link->load;
}

static void on_link_down(struct scsi_link_user *user)
{
	struct scsi_path *path = container_of(user, struct scsi_path, user);
	scsi_path_take_down(path, path->link->state == SCSI_LINK_DRAINING ? PATH_LOGGED_OUT : PATH_LOST);
}

static void on_attention(struct scsi_link_user *user, const uint8_t lun[8])
{
	struct scsi_path *path = container_of(user, struct scsi_path, user);
	if (memcmp(path->address.lun, lun, sizeof path->address.lun) == 0)
		scsi_path_take_down(path, PATH_CHANGED);
}

static void on_doubt(struct scsi_link_user *user)
{
	struct scsi_path *path = container_of(user, struct scsi_path, user);
	struct scsi_paths *paths = path->paths;
	paths->block.doubt(paths->block.user, (uint32_t)(path - paths->each));
}

static bool has_alternative(struct scsi_link_user *user)
{
	struct scsi_path *path = container_of(user, struct scsi_path, user);
	struct scsi_paths *paths = path->paths;
	return paths->block.is_mute(paths->block.user, (uint32_t)(path - paths->each));
}

static bool has_other_link(struct scsi_link_user *user)
{
	const struct scsi_path *path = container_of(user, struct scsi_path, user);
	for (uint32_t index = 0; index < ISERD_ROUTES; index++)
		if (path->paths->each[index].link && path->paths->each[index].link != path->link)
			return true;
	return false;
}

void scsi_paths_init(struct scsi_paths *paths, struct scsi_deferred_errors *errors)
{
	paths->errors = errors;
	list_append(&errors->disks, &paths->node);
	for (struct scsi_path *path = paths->each; path < paths->each + ISERD_ROUTES; path++)
		*path = (struct scsi_path){.paths = paths,
					   .user = {.link_down = on_link_down,
						    .attention = on_attention,
						    .doubt = on_doubt,
						    .has_alternative = has_alternative,
						    .has_other_link = has_other_link}};
}

static struct scsi_address *find_unclaimed(struct scsi_deferred_errors *errors, const struct scsi_address *at)
{
	for (uint32_t index = 0; index < errors->unclaimed_count; index++)
		if (memcmp(&errors->unclaimed[index], at, sizeof *at) == 0)
			return &errors->unclaimed[index];
	return NULL;
}

void scsi_path_connect(struct scsi_path *path, struct scsi_link *link, const uint8_t lun[8])
{
	if (link && link == path->link && memcmp(path->address.lun, lun, sizeof path->address.lun) == 0)
		return;
	scsi_path_take_down(path, PATH_CLOSED);
	if (!link)
		return;
	path->link = link;
	path->address.session_key = link->session_key;
	memcpy(path->address.lun, lun, sizeof path->address.lun);
	scsi_link_join(link, &path->user, lun);

	struct scsi_deferred_errors *errors = path->paths->errors;
	struct scsi_address *unclaimed = find_unclaimed(errors, &path->address);
	if (unclaimed)
		*unclaimed = errors->unclaimed[--errors->unclaimed_count];
	if (unclaimed || errors->overflowed)
		path->paths->block.write_lost(path->paths->block.user);
}

void scsi_report_deferred_error(struct scsi_deferred_errors *errors, uint64_t session_key,
				const uint8_t lun[8])
{
	struct scsi_address address = {.session_key = session_key};
	memcpy(address.lun, lun, sizeof address.lun);
	bool claimed = false;
	list_for_each(disk, &errors->disks, struct scsi_paths, node) {
		bool concerned = false;
		for (uint32_t index = 0; index < ISERD_ROUTES; index++)
			concerned |= memcmp(&disk->each[index].address, &address, sizeof address) == 0;
		if (concerned)
			disk->block.write_lost(disk->block.user);
		claimed |= concerned;
	}
	if (claimed || find_unclaimed(errors, &address))
		return;
	if (errors->unclaimed_count < SCSI_UNCLAIMED_ERRORS)
		errors->unclaimed[errors->unclaimed_count++] = address;
	else
		errors->overflowed = true;
}
