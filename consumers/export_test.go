package consumers

// BatchMessages is how many messages make a full batch.
const BatchMessages = batchMessages
